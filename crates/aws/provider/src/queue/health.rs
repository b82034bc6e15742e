//! Polls EC2 and the Application Recovery Controller for instance states, status checks and zonal
//! shifts.

use std::collections::BTreeSet;

use aws_sdk_arczonalshift::types::{AppliedStatus, AutoshiftAppliedStatus};
use aws_sdk_ec2::types::{Instance, InstanceStatus, InstanceStatusEvent, StatusType};
use jiff::Timestamp;
use joiner_model::interruption::{InstanceFacts, MaintenanceCode, Notice, NoticeKind, Power};

use super::InterruptionClients;
use crate::error::{Result, optional};
use crate::{tags, timestamp};

/// EC2 takes at most this many values in a filter.
const FILTER_VALUES: usize = 200;

impl InterruptionClients {
    pub(super) async fn inspect(&self, ids: &[String]) -> Result<Vec<InstanceFacts>> {
        let mut facts = Vec::new();
        for ids in ids.chunks(FILTER_VALUES) {
            let request = self
                .session
                .ec2
                .describe_instances()
                .filters(tags::filter("instance-id", ids));
            let page = |token| {
                request
                    .clone()
                    .max_results(1000)
                    .set_next_token(token)
                    .send()
            };
            let groups = self.session.list("ec2:DescribeInstances", page, |page| {
                (page.reservations, page.next_token)
            });
            facts.extend(
                groups
                    .await?
                    .into_iter()
                    .filter_map(|group| group.instances)
                    .flatten()
                    .filter_map(facts_of),
            );
        }
        Ok(facts)
    }

    pub(super) async fn statuses(&self) -> Result<Vec<Notice>> {
        let request = self
            .session
            .ec2
            .describe_instance_status()
            .max_results(1000);
        let page = |token| request.clone().set_next_token(token).send();
        let all = self
            .session
            .list("ec2:DescribeInstanceStatus", page, |page| {
                (page.instance_statuses, page.next_token)
            });
        let statuses = all.await?;
        let now = Timestamp::now();
        Ok(statuses
            .iter()
            .flat_map(|status| notices(status, now))
            .collect())
    }

    pub(super) async fn shifted_zones(&self) -> Result<BTreeSet<String>> {
        let describe = || async {
            let request = || {
                self.session
                    .eks
                    .describe_cluster()
                    .name(&self.cluster)
                    .send()
            };
            let reply = self.session.send("eks:DescribeCluster", request).await;
            reply.map(|reply| reply.cluster.and_then(|cluster| cluster.arn))
        };
        let arn = self.cluster_arn.get_or_try_init(describe).await?;
        let request = || {
            self.zonal_shift
                .get_managed_resource()
                .set_resource_identifier(arn.clone())
                .send()
        };
        // A cluster that has zonal shift turned off is not a managed resource.
        let Some(reply) = optional(
            self.session
                .send("arc-zonal-shift:GetManagedResource", request)
                .await,
        )?
        else {
            self.session.warn_once(
                "zonal shift",
                "ENABLE_ZONAL_SHIFT is set, but the EKS cluster has zonal shift off",
            );
            return Ok(BTreeSet::new());
        };
        let manual = reply
            .zonal_shifts()
            .iter()
            .filter(|shift| shift.applied_status == AppliedStatus::Applied);
        let automatic = reply
            .autoshifts()
            .iter()
            .filter(|shift| shift.applied_status == AutoshiftAppliedStatus::Applied);
        Ok(manual
            .map(|shift| shift.away_from.clone())
            .chain(automatic.map(|shift| shift.away_from.clone()))
            .collect())
    }
}

fn facts_of(instance: Instance) -> Option<InstanceFacts> {
    let reason = instance
        .state_reason()
        .and_then(|reason| reason.code())
        .unwrap_or_default();
    Some(InstanceFacts {
        power: Power::of(instance.state()?.name()?.as_str()),
        reclaimed: reason.starts_with("Server.SpotInstance"),
        tags: tags::from_ec2(instance.tags()),
        id: instance.instance_id?,
    })
}

/// Returns the notices in an instance's status. A failed check of attached volumes is left out,
/// because the volume would follow the pod to its next node.
fn notices(status: &InstanceStatus, now: Timestamp) -> Vec<Notice> {
    let checks = [
        (status.instance_status(), false),
        (status.system_status(), true),
    ];
    let impaired = checks.into_iter().filter_map(|(check, system)| {
        let failed = check?
            .details()
            .iter()
            .filter(|detail| detail.status == Some(StatusType::Failed));
        Some((
            failed
                .filter_map(|detail| timestamp(detail.impaired_since?))
                .min()?,
            NoticeKind::Impaired { system },
        ))
    });

    // EC2 lists an event for a week after it is over, and says so only in its description.
    let is_open = |event: &&InstanceStatusEvent| {
        !["[Completed]", "[Canceled]"]
            .iter()
            .any(|mark| event.description().unwrap_or_default().starts_with(mark))
    };
    let open = status.events().iter().filter(is_open).filter_map(|event| {
        let start = event.not_before.and_then(timestamp).unwrap_or(now);
        Some(NoticeKind::Maintenance {
            code: MaintenanceCode::of(event.code()?.as_str()),
            start,
        })
    });
    let mut kinds: Vec<_> = open.map(|kind| (now, kind)).collect();
    if kinds.is_empty() && !status.events().is_empty() {
        kinds.push((now, NoticeKind::MaintenanceClosed));
    }
    kinds.extend(impaired);
    let notice = |(time, kind)| {
        Some(Notice {
            instance_id: status.instance_id.clone()?,
            time,
            kind,
        })
    };
    kinds.into_iter().filter_map(notice).collect()
}
