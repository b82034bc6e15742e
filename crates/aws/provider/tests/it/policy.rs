//! The provider needs no more than Karpenter's stock IAM policy.

use std::collections::BTreeSet;
use std::sync::Arc;

use joiner_model::CapacityType;
use joiner_model::cloud::{CloudCall, CloudReply};
use joiner_testbed::aws::STOCK_POLICY;
use serde_json::json;

use crate::support::*;

/// Makes every request that the provider has, except those about interruptions. The class's role is
/// `node`.
pub async fn whole_life(account: &Account) {
    account.reserve("cr-1", 1, json!({}));
    account.add_placement_group();
    assert!(matches!(
        account.aws.call(CloudCall::LoadCatalog).await,
        CloudReply::Catalog(_)
    ));
    let changes = json!({
        "instanceProfile": null,
        "role": "node",
        "tags": {"team": "a"},
        "capacityReservationSelectorTerms": [{"id": "cr-1"}],
        "placementGroupSelector": {"name": "rack"},
    });
    let class = account.ready(class(changes)).await;
    for capacity_type in CapacityType::ALL {
        let claim = capacity_type.to_string();
        let id = account
            .launched(&launch_of(&class, &claim, &["m5.large"], capacity_type))
            .await
            .id;
        assert_eq!(
            account.instances(CloudCall::FindInstance { claim }).await[0].id,
            id
        );
        account
            .done(CloudCall::TagInstance {
                id: id.clone(),
                tags: [("Name".into(), "node".into())].into(),
            })
            .await;
        assert_eq!(
            account.instances(CloudCall::ListInstances).await[0].tags["Name"],
            "node"
        );
        assert!(matches!(
            account
                .aws
                .call(CloudCall::Terminate { id: id.clone() })
                .await,
            CloudReply::Terminating(_)
        ));
        assert!(
            account.instances(CloudCall::DescribeInstance { id }).await[0]
                .state
                .is_ending()
        );
    }
    account.done(CloudCall::DeleteUnusedTemplates).await;
    account
        .done(CloudCall::DeleteUnusedProfiles {
            keep: BTreeSet::new(),
        })
        .await;
    account.done(CloudCall::ReleaseClass(Arc::new(class))).await;
}

#[tokio::test]
async fn every_action_is_in_the_stock_policy() {
    let account = Account::with_moto();
    whole_life(&account).await;
    let requests = account.strict.requests();
    let used: BTreeSet<_> = requests
        .iter()
        .flat_map(|request| &request.accesses)
        .map(|access| access.action.as_str())
        .collect();
    let stock: BTreeSet<_> = STOCK_POLICY.split_whitespace().collect();
    assert_eq!(account.strict.beyond_stock_policy(), BTreeSet::new());
    let for_interruptions = [
        "arc-zonal-shift:GetManagedResource",
        "ec2:DescribeInstanceStatus",
        "sqs:DeleteMessage",
        "sqs:GetQueueUrl",
        "sqs:ReceiveMessage",
    ];
    assert_eq!(
        Vec::from_iter(stock.difference(&used).copied()),
        for_interruptions,
        "the rest was exercised"
    );
}
