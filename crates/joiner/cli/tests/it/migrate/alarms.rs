//! `--from-account`, with alarms and metric filters that moto stores and lists.

use joiner_testbed::aws::StrictAws;

use super::old_stack::{messages, shop, values_file};
use super::*;

fn metric(namespace: &str, name: &str, dimensions: &[(&str, &str)]) -> Value {
    let dimensions = dimensions.iter();
    let dimensions = dimensions.map(|(key, value)| json!({"Name": key, "Value": value}));
    json!({"Namespace": namespace, "MetricName": name, "Dimensions": Value::from_iter(dimensions)})
}

fn put_alarms(account: &StrictAws) {
    let shop = ("ClusterName", "shop");
    let of_service = [shop, ("Namespace", "a"), ("Service", "b")];
    let stat =
        |metric| json!({"Id": "m", "MetricStat": {"Metric": metric, "Period": 60, "Stat": "Sum"}});
    let math = json!({"Metrics": [
        {"Id": "e", "Expression": "m * 2"},
        stat(metric("Shop", "orders", &[("metric_type", "counter")])),
    ]});
    let select = "SELECT MAX(queue_depth) FROM SCHEMA(\"ContainerInsights/Prometheus\", \
                  ClusterName, queue) WHERE ClusterName = 'shop'";
    let insights = |name, dimensions| metric("ContainerInsights", name, dimensions);
    let alarms = [
        ("cpu", insights("pod_cpu_utilization", &of_service)),
        (
            "nodes",
            insights("cluster_failed_node_count", &of_service[..1]),
        ),
        ("enhanced", insights("replicas_ready", &of_service[..1])),
        (
            "elsewhere",
            insights("teleports", &[("ClusterName", "other")]),
        ),
        ("statsd", math),
        (
            "scraped",
            json!({"Metrics": [{"Id": "q", "Expression": select, "Period": 60}]}),
        ),
        ("embedded", metric("Billing", "invoices", &[])),
        ("filtered", metric("Logs", "stuck", &[])),
        ("lambda", metric("Logs", "crashes", &[])),
        (
            "queue",
            metric("AWS/SQS", "ApproximateAgeOfOldestMessage", &[]),
        ),
    ];
    for (name, mut alarm) in alarms {
        alarm["AlarmName"] = name.into();
        alarm["ComparisonOperator"] = "GreaterThanThreshold".into();
        alarm["EvaluationPeriods"] = 1.into();
        account.ask_json("monitoring", "PutMetricAlarm", &alarm);
    }
    for (name, group) in [
        ("stuck", "/aws/containerinsights/shop/prometheus"),
        ("crashes", "/aws/lambda/resize"),
    ] {
        account.ask_json("logs", "CreateLogGroup", &json!({"logGroupName": group}));
        let made = json!({"metricNamespace": "Logs", "metricName": name, "metricValue": "1"});
        let filter = json!({
            "logGroupName": group,
            "filterName": name,
            "filterPattern": "{ $.queue_depth > 9 }",
            "metricTransformations": [made],
        });
        account.ask_json("logs", "PutMetricFilter", &filter);
    }
}

#[test]
fn alarms_that_would_lose_their_data_are_named() {
    let account = StrictAws::with_moto(&[]);
    account.set_rate_factor(10.0);
    put_alarms(&account);
    let check = |objects: Vec<Value>, args: &[&str]| {
        let mut command = joiner(&["migrate", "check", "-f-", "--from-account", "-ojson"]);
        command
            .args(args)
            .envs(joiner_testbed::aws_variables(&account.endpoint()));
        run(&mut command, list_of(objects))
    };
    let named = |report: &Value, id| {
        let names = messages(report, id).into_iter();
        let mut names: Vec<_> = names.filter_map(|it| it.split(' ').nth(2)).collect();
        names.sort_unstable();
        names.join(" ")
    };

    let ran = check(shop(), &[]);
    let report = ran.json();
    assert_eq!(ran.code, 0, "{ran:#?}");
    assert_eq!(named(&report, "idle-alarm"), "enhanced");
    let counts = messages(&report, "alarms-checked")[0];
    assert!(
        counts.ends_with(": 6 of 10; metric filters: 1 of 2"),
        "{counts}"
    );

    // The chart's default has Container Insights, and nothing else that the old stack had.
    let default = values_file(&json!({"clusterName": "shop"}));
    let report = check(shop(), &["--with-values", default.path().to_str().unwrap()]).json();
    assert_eq!(named(&report, "alarm"), "embedded filtered scraped statsd");
    assert_eq!(messages(&report, "metric-filter").len(), 1);

    // Where the old configuration cannot be read, its usual namespaces and its ports tell.
    let mut unread = shop().split_off(3);
    unread.push(karpenter("1.8.2", variables(&[("CLUSTER_NAME", "shop")])));
    let report = check(unread, &[]).json();
    assert_eq!(named(&report, "alarm"), "embedded filtered scraped statsd");

    account.deny("logs:DescribeMetricFilters");
    let denied = check(shop(), &[]);
    assert!(
        denied.code == 3 && denied.stderr.contains("logs:DescribeMetricFilters"),
        "{denied:#?}"
    );
}
