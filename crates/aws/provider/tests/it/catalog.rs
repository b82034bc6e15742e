//! Tests how the account's own catalogue is loaded.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_aws_provider::{Aws, AwsSettings};
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_model::{Catalog, CatalogEntry};
use joiner_testbed::aws::{StrictAws, TYPES};

use crate::support::*;

async fn load(aws: &Aws) -> Arc<Catalog> {
    match aws.call(CloudCall::LoadCatalog).await {
        CloudReply::Catalog(catalog) => catalog,
        other => panic!("{other:?}"),
    }
}

fn entry<'a>(catalog: &'a Catalog, name: &str) -> &'a CatalogEntry {
    catalog
        .types
        .iter()
        .find(|known| known.name == name)
        .unwrap()
}

fn built_in_price() -> f64 {
    entry(&joiner_catalog::built_in(REGION).unwrap(), "m5.large").on_demand
}

#[tokio::test]
async fn it_has_the_newest_prices_for_linux_and_windows() {
    let catalog = load(&Account::new().aws).await;
    assert_eq!(
        (catalog.types.len(), catalog.caveats.len()),
        (TYPES.len(), 0)
    );
    let m5 = entry(&catalog, "m5.large");
    assert_eq!(
        (
            m5.on_demand,
            m5.spot[ZONE_A],
            m5.windows_on_demand,
            m5.windows_spot[ZONE_A]
        ),
        (0.1, 0.05, Some(0.2), 0.1)
    );
    assert_eq!(m5.zones, ["us-east-1a", "us-east-1b", "us-east-1c"]);
    assert_eq!(entry(&catalog, "m6g.large").windows_on_demand, None);
    assert_eq!(catalog.zone_ids[ZONE_A], "zone-a");
}

/// moto serves EC2's recorded answers, from which a script also made the built-in catalogue.
#[tokio::test]
async fn live_facts_equal_built_in_ones_so_that_no_label_changes() {
    let live = load(&Account::with_moto().aws).await;
    let built_in = joiner_catalog::built_in(REGION).unwrap();
    let facts = |known: &CatalogEntry| CatalogEntry {
        zones: Vec::new(),
        on_demand: 0.0,
        spot: [].into(),
        windows_on_demand: None,
        windows_spot: [].into(),
        nested_virtualization: None,
        network_cards: None,
        placement_strategies: None,
        ..known.clone()
    };
    let m5 = entry(&live, "m5.large");
    assert_eq!(
        (m5.nested_virtualization, m5.network_cards),
        (Some(false), Some(1))
    );
    assert!(
        m5.placement_strategies
            .as_ref()
            .unwrap()
            .contains(&"cluster".into())
    );
    for (name, ..) in TYPES {
        assert_eq!(facts(entry(&live, name)), facts(entry(&built_in, name)));
    }
}

#[tokio::test]
async fn prices_that_cannot_be_had_are_the_last_known_ones() {
    let mut account = Account::new();
    load(&account.aws).await;
    account.strict.set_price_factor(2.0);
    account.strict.deny("pricing:GetProducts");
    let catalog = load(&account.aws).await;
    assert_eq!(
        (
            entry(&catalog, "m5.large").on_demand,
            entry(&catalog, "m5.large").spot[ZONE_A]
        ),
        (0.1, 0.1)
    );
    assert!(
        catalog.caveats[0]
            .to_string()
            .contains("pricing:GetProducts"),
        "{:?}",
        catalog.caveats
    );

    account.restart();
    account.strict.deny("ec2:DescribeSpotPriceHistory");
    let catalog = load(&account.aws).await;
    assert_eq!(
        [
            entry(&catalog, "m5.large").on_demand,
            entry(&catalog, "m5.large").spot[ZONE_A]
        ],
        [built_in_price(); 2]
    );
    assert_eq!(catalog.caveats.len(), 2);

    account.strict.deny("ec2:DescribeInstanceTypeOfferings");
    assert!(matches!(
        account.aws.call(CloudCall::LoadCatalog).await,
        CloudReply::Failed(_)
    ));
}

#[tokio::test]
async fn each_partition_asks_the_price_list_where_it_has_one() {
    for (region, isolated_vpc, asked, price) in [
        ("eu-west-1", false, Some("eu-central-1"), 0.1),
        ("cn-north-1", false, Some("cn-northwest-1"), 0.1),
        ("us-gov-west-1", false, None, built_in_price()),
        ("us-east-1", true, None, built_in_price()),
    ] {
        let strict = StrictAws::alone(region);
        let catalog = load(&connect(
            &strict,
            region,
            AwsSettings {
                isolated_vpc,
                ..settings()
            },
        ))
        .await;
        let regions: BTreeSet<_> = strict
            .requests_for("pricing:GetProducts")
            .into_iter()
            .map(|request| request.region)
            .collect();
        assert_eq!(regions, asked.map(str::to_owned).into_iter().collect());
        let m5 = entry(&catalog, "m5.large");
        assert_eq!(
            (m5.on_demand, m5.spot[&format!("{region}a")]),
            (price, 0.05),
            "{region}"
        );
        assert_eq!(
            catalog
                .caveats
                .iter()
                .any(|caveat| caveat.to_string().contains("CNY")),
            region.starts_with("cn-")
        );
    }
}
