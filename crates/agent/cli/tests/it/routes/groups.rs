//! Which log groups a route's retention applies to.

use joiner_agent_base::config::ConfigFile;
use joiner_agent_base::host::Host;
use joiner_agent_logs::settings::LogSettings;
use serde_json::json;

use super::{config, route};

/// Takes a group's template and its retention for each route.
fn settings(groups: &[(&str, Option<u32>)]) -> anyhow::Result<LogSettings> {
    let routes = groups.iter().enumerate().map(|(index, (group, days))| {
        let keys = json!({"log_group_name": group, "retention_in_days": days});
        route(&index.to_string(), keys)
    });
    let (file, _) = ConfigFile::from_value(&config(&Vec::from_iter(routes)))?;
    let host = Host {
        cluster: "c".into(),
        ..Default::default()
    };
    LogSettings::new(&file, &host)
}

#[test]
fn a_templates_retention_reaches_no_group_of_another() {
    let logs = settings(&[
        ("/aws/containerinsights/{cluster_name}/{namespace}", Some(1)),
        ("/eks/{record.team}", Some(3)),
        ("/eks/audit/{namespace}", Some(365)),
        ("/eks/kept/{namespace}", None),
        ("/eks/ledger", None),
    ]);
    let groups = logs.unwrap().groups;
    for (group, days) in [
        ("/aws/containerinsights/c/shop", Some(1)),
        ("/aws/containerinsights/c/shop/orders", None),
        ("/aws/containerinsights/c/application", None),
        ("/aws/containerinsights/c/performance", None),
        ("/eks/a/b", Some(3)),
        ("/eks/audit/shop", Some(365)),
        ("/eks/kept/shop", None),
        ("/eks/ledger", None),
    ] {
        assert_eq!(groups.settings(group).retention_days, days, "{group}");
    }
}

#[test]
fn templates_that_name_the_same_groups_must_agree() {
    let logs = settings(&[("/eks/{namespace}", None), ("/eks/{pod}", Some(7))]).unwrap();
    assert_eq!(logs.groups.settings("/eks/a").retention_days, Some(7));
    let both = [("/eks/{namespace}", Some(7)), ("/eks/{pod}", Some(365))];
    let error = format!("{:#}", settings(&both).unwrap_err());
    assert!(error.contains("routes[1]: retention_in_days"), "{error}");
}
