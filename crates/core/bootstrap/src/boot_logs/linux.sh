# shellcheck shell=bash
# Sends this boot's logs to CloudWatch Logs. Arguments: the log group, and the seconds to go on for.
# Comment lines and indentation are left out of user data.
group=$1 end=$((SECONDS + $2)) root=${JOINER_ROOT-} next_report=0
imds=${AWS_EC2_METADATA_SERVICE_ENDPOINT-}
[ "${AWS_EC2_METADATA_DISABLED-}" = true ] || : "${imds:=http://169.254.169.254}"
export LC_ALL=C
declare -A sent
cd "$root/run/joiner-boot-logs" || exit

meta() { curl -sfm 3 --noproxy '*' -H "X-aws-ec2-metadata-token: $token" "${imds%/}/latest/meta-data/$1"; }
field() { sed -n "s/.*\"$1\" *: *\"\([^\"]*\)\".*/\1/p" <<< "$keys"; }

sign_in() {
  [ "$imds" ] &&
    token=$(curl -sfm 3 --noproxy '*' -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 600' "${imds%/}/latest/api/token") &&
    id=$(meta instance-id) && region=$(meta placement/region) && role=$(meta iam/security-credentials/) &&
    keys=$(meta "iam/security-credentials/$role") &&
    url=${AWS_ENDPOINT_URL:-https://logs.$region.$(meta services/domain)}
}

# The keys go through a pipe, since any process can read another's arguments.
call() {
  printf '{"logGroupName":"%s"%s}' "$group" "$2" > request
  printf 'user="%s:%s"\nheader="X-Amz-Security-Token: %s"\n' "$(field AccessKeyId)" "$(field SecretAccessKey)" "$(field Token)" |
    curl -sSm 10 -K - --aws-sigv4 "aws:amz:$region:logs" -H 'Content-Type: application/x-amz-json-1.1' \
      -H "X-Amz-Target: Logs_20140328.$1" --data-binary @request -w ' HTTP %{http_code}' "${url%/}/" > answer 2>&1
  grep -q 'HTTP 200$' answer
}

open_stream() {
  stream=",\"logStreamName\":\"$id\""
  call CreateLogStream "$stream" || grep -q AlreadyExists answer && return
  grep -q NotFound answer || return
  call CreateLogGroup '' && call PutRetentionPolicy ',"retentionInDays":14'
  call CreateLogStream "$stream"
}

# Cuts lines short, and leaves only printable ASCII with no values of secrets.
# boot_logs.rs fills in the patterns.
clean() {
  cut -c1-1500 | tr '\t' ' ' | tr -d '\r' | tr -c '\n -~' '?' | sed -E 'SECRET_PATTERNS'
}

collect() {
  for unit in nodeadm-config nodeadm-run kops-configuration containerd kubelet; do
    journalctl -b -q --no-pager -o short-iso -u $unit | head -n 20000 > $unit.log
  done
  head -n 20000 "$root/var/log/cloud-init-output.log" > cloud-init-output.log
}

# Only whole lines count, and a batch stays under a megabyte.
ship() {
  [ "$opened" ] || { sign_in && open_stream && opened=1; } || return
  for file in *.log; do
    while from=${sent[$file]-0} to=$(wc -l < "$file"); ((to > from + 500)) && to=$((from + 500)); ((to > from)); do
      events=$(sed -n "$((from + 1)),${to}p" "$file" | clean |
        sed "s/[\\\\\"]/\\\\&/g; s/.*/{\"timestamp\":$(date +%s)000,\"message\":\"[${file%.log}] &\"}/" | paste -sd,)
      call PutLogEvents "$stream,\"logEvents\":[$events]" || { opened=; return 1; }
      sent[$file]=$to
    done
  done
}

report() {
  errors=$(grep -E ' [EF][0-9]{4} |[Ee]rror|[Ff]ailed' kubelet.log | tail -n 10 | clean)
  [ "$errors" = "${reported-}" ] && return
  reported=$errors next_report=$((SECONDS + 60))
  printf 'joiner: cannot send boot logs: %s\n%s\n' "$(head -c 200 answer | tr '\n' ' ')" "$errors" >> "$root/dev/console"
}

opened=
echo no instance metadata > answer
while :; do
  last=
  ((SECONDS >= end)) || grep -qsx joiner-agent "$root"/proc/[0-9]*/comm && last=1
  collect
  ship || { ((last || SECONDS >= next_report)) && report; }
  [ "$last" ] && break
  sleep 5
done
rm -f ./*
