# The YAML syntax, with processors and a tag from the path.
env:
  GROUP: /teams
service:
  parsers_file: parsers.conf
pipeline:
  inputs:
    - name: tail
      path: /var/log/containers/w*
      tag: pods.<namespace>.<pod>
      tag_regex: (?<pod>[^/_]+)_(?<namespace>[^_]+)_
      multiline.parser: cri
      processors:
        logs:
          - name: parser
            key_name: log
            parser: pair
  filters:
    - name: modify
      match_regex: pods\.shop\.
      remove: [time, _p]
  outputs:
    - name: cloudwatch_logs
      match: pods.*
      region: us-east-1
      logGroupName: ${GROUP}
      log_stream_prefix: ${UNSET:-from}-
      processors:
        logs:
          - name: content_modifier
            action: rename
            key: log
            value: message
