# Each pod has the one container `app`, whose log has these lines after their time.
pods:
  - name: web-0
    namespace: shop
    labels: {app.kubernetes.io/name: web}
    lines:
      - stdout F plain
      - 'stdout F {"level":"info","msg":"ok\n","Token":"t","user":{"id":7}}'
      - 'stderr F {"level":"error","code":30}'
  - name: quiet-0
    namespace: shop
    annotations: {fluentbit.io/exclude: "true"}
    lines: [stdout F private]
  - name: worker-0
    namespace: jobs
    annotations: {fluentbit.io/parser: pair, fluentbit.io/exclude_stdout: "true"}
    lines:
      - stderr F n=3
      - stderr F   indented
      - stdout F done
files:
  /var/log/app/a/x.log: "first\n second\nthird\n"
  /var/log/app/b/old.log: "left out\n"
