//! Finds, tags and terminates EC2 instances.

use std::sync::Arc;

use aws_sdk_ec2::types::{self as ec2, Filter, InstanceLifecycleType, InstanceStateName};
use futures::FutureExt;
use futures::future::{BoxFuture, join};
use joiner_model::cloud::{CLAIM_TAG, CloudError, ErrorKind, Instance, InstanceState, TOKEN_TAG};
use joiner_model::{CapacityType, Labels, keys};

use crate::batch::{BatchResults, CallBatcher};
use crate::error::{Result, is_transient};
use crate::tags::{self, filter};
use crate::{Session, timestamp};

const MAX_FILTER_BYTES: usize = 255;
const NOT_TERMINATED: [&str; 5] = ["pending", "running", "stopping", "stopped", "shutting-down"];

/// The calls about instances that exist already. Calls about single instances are batched.
pub(crate) struct Instances {
    session: Arc<Session>,
    cluster: String,
    by_id: CallBatcher<Vec<Instance>>,
    by_claim: CallBatcher<Vec<Instance>>,
    by_fleet: CallBatcher<Vec<Instance>>,
    terminations: CallBatcher<Result<InstanceState>>,
}

impl Instances {
    pub fn new(session: &Arc<Session>, cluster: &str) -> Self {
        let terminating = Arc::clone(session);
        let claim_filter = format!("tag:{CLAIM_TAG}");
        Self {
            session: Arc::clone(session),
            cluster: cluster.to_owned(),
            // A filter, unlike a list of ids, does not fail the batch for one that is unknown.
            by_id: lookup(session, Vec::new(), "instance-id".to_owned(), |instance| {
                Some(&instance.id)
            }),
            by_claim: lookup(
                session,
                tags::owned_filters(cluster),
                claim_filter,
                Instance::claim,
            ),
            by_fleet: lookup(
                session,
                tags::owned_filters(cluster),
                format!("tag:{TOKEN_TAG}"),
                Instance::fleet_token,
            ),
            terminations: CallBatcher::spawn(move |ids| {
                let session = Arc::clone(&terminating);
                async move { Ok(terminate(&session, &ids).await) }
            }),
        }
    }

    pub async fn describe(&self, id: &str) -> Result<Vec<Instance>> {
        // EC2 would refuse the whole batch because of such an id.
        if id.len() > MAX_FILTER_BYTES {
            return Ok(Vec::new());
        }
        Ok(self.by_id.ask(id).await?.unwrap_or_default())
    }

    pub async fn find(&self, claim: &str) -> Result<Vec<Instance>> {
        Ok(self.owned(self.by_claim.ask(claim).await?.unwrap_or_default()))
    }

    pub async fn find_fleet(&self, token: &str) -> Result<Vec<Instance>> {
        if token.len() > MAX_FILTER_BYTES {
            return Ok(Vec::new());
        }
        Ok(self.owned(self.by_fleet.ask(token).await?.unwrap_or_default()))
    }

    pub async fn list(&self) -> Result<Vec<Instance>> {
        let mut filters = tags::owned_filters(&self.cluster);
        filters.extend([
            filter("tag-key", [keys::NODE_POOL]),
            filter("instance-state-name", NOT_TERMINATED),
        ]);
        Ok(self.owned(describe(&self.session, filters).await?))
    }

    pub async fn tag(&self, id: &str, tags: &Labels) -> Result<()> {
        let request = || {
            self.session
                .ec2
                .create_tags()
                .resources(id)
                .set_tags(tags::to_ec2(tags))
                .send()
        };
        self.session.send("ec2:CreateTags", request).await.map(drop)
    }

    /// Checks the instance's tags first, so that a wrong provider id cannot terminate someone
    /// else's instance even under a loose IAM policy.
    pub async fn terminate(&self, id: &str) -> Result<InstanceState> {
        let unknown = || {
            CloudError::new(
                ErrorKind::NotFound,
                "InvalidInstanceID.NotFound",
                format!("no instance {id}"),
            )
        };
        let instance = self.describe(id).await?.pop().ok_or_else(unknown)?;
        if instance.state.is_ending() {
            return Ok(instance.state);
        }
        if !tags::is_owned(&self.cluster, &instance.tags) {
            let message = format!(
                "{id} is not tagged as owned by the cluster {}",
                self.cluster
            );
            return Err(CloudError::new(ErrorKind::Denied, "NotOwned", message));
        }
        self.terminations
            .ask(id)
            .await?
            .unwrap_or(Ok(instance.state))
    }

    fn owned(&self, mut instances: Vec<Instance>) -> Vec<Instance> {
        let is_of_a_pool = |tags: &Labels| {
            tags.contains_key(keys::NODE_POOL) && tags.contains_key(keys::NODE_CLASS)
        };
        instances.retain(|instance| {
            tags::is_owned(&self.cluster, &instance.tags) && is_of_a_pool(&instance.tags)
        });
        instances
    }
}

/// Looks instances up by the values of one filter, which `key` reads back from each.
fn lookup(
    session: &Arc<Session>,
    fixed: Vec<Filter>,
    name: String,
    key: fn(&Instance) -> Option<&str>,
) -> CallBatcher<Vec<Instance>> {
    let session = Arc::clone(session);
    CallBatcher::spawn(move |values| {
        let session = Arc::clone(&session);
        let filters = [fixed.clone(), vec![filter(&name, values)]].concat();
        async move {
            let mut answers = BatchResults::<Vec<_>>::new();
            for instance in describe(&session, filters).await? {
                answers
                    .entry(key(&instance).unwrap_or_default().to_owned())
                    .or_default()
                    .push(instance);
            }
            Ok(answers)
        }
    })
}

async fn describe(session: &Session, filters: Vec<Filter>) -> Result<Vec<Instance>> {
    let request = session
        .ec2
        .describe_instances()
        .set_filters(Some(filters))
        .max_results(1000);
    let page = |token| request.clone().set_next_token(token).send();
    let reservations = session
        .list("ec2:DescribeInstances", page, |page| {
            (page.reservations, page.next_token)
        })
        .await?;
    Ok(reservations
        .into_iter()
        .flat_map(|held| held.instances.unwrap_or_default())
        .filter_map(convert)
        .collect())
}

/// Terminates a batch. One instance that is protected or gone fails the whole call, so a refused
/// batch is halved until that instance stands alone.
fn terminate<'a>(
    session: &'a Session,
    ids: &'a [String],
) -> BoxFuture<'a, BatchResults<Result<InstanceState>>> {
    async move {
        let request = || {
            session
                .ec2
                .terminate_instances()
                .set_instance_ids(Some(ids.to_vec()))
                .send()
        };
        match session.send("ec2:TerminateInstances", request).await {
            Ok(output) => (output.terminating_instances.into_iter().flatten())
                .filter_map(|change| Some((change.instance_id?, Ok(state(change.current_state)))))
                .collect(),
            Err(error) if ids.len() == 1 || is_transient(&error) => ids
                .iter()
                .map(|id| (id.clone(), Err(error.clone())))
                .collect(),
            Err(_) => {
                let (left, right) = ids.split_at(ids.len() / 2);
                let (left, right) = join(terminate(session, left), terminate(session, right)).await;
                left.into_iter().chain(right).collect()
            }
        }
    }
    .boxed()
}

pub(crate) fn convert(instance: ec2::Instance) -> Option<Instance> {
    let placement = instance.placement?;
    let reservation_id = instance.capacity_reservation_id.filter(|id| !id.is_empty());
    // An on-demand instance may match an open reservation by chance. Only one that targets it
    // counts as reserved.
    let is_targeted = instance
        .capacity_reservation_specification
        .is_some_and(|aim| aim.capacity_reservation_target.is_some());
    let capacity_type = match instance.instance_lifecycle {
        Some(InstanceLifecycleType::Spot) => CapacityType::Spot,
        _ if is_targeted && reservation_id.is_some() => CapacityType::Reserved,
        _ => CapacityType::OnDemand,
    };
    let profile_arn = instance
        .iam_instance_profile
        .and_then(|profile| profile.arn);
    Some(Instance {
        id: instance.instance_id?,
        state: state(instance.state),
        instance_type: instance.instance_type?.as_str().to_owned(),
        zone: placement.availability_zone?,
        capacity_type,
        image_id: instance.image_id.unwrap_or_default(),
        subnet_id: instance.subnet_id.unwrap_or_default(),
        security_group_ids: instance
            .security_groups
            .into_iter()
            .flatten()
            .filter_map(|group| group.group_id)
            .collect(),
        reservation_id: if capacity_type == CapacityType::Reserved {
            reservation_id
        } else {
            None
        },
        placement_group_id: placement.group_id.filter(|id| !id.is_empty()),
        placement_partition: placement.partition_number,
        instance_profile: profile_arn.and_then(|arn| arn.rsplit('/').next().map(str::to_owned)),
        // An unknown age must not look old to garbage collection.
        launched: instance
            .launch_time
            .and_then(timestamp)
            .unwrap_or_else(jiff::Timestamp::now),
        tags: tags::from_ec2(&instance.tags.unwrap_or_default()),
    })
}

fn state(state: Option<ec2::InstanceState>) -> InstanceState {
    match state.and_then(|state| state.name) {
        Some(InstanceStateName::Running) => InstanceState::Running,
        Some(InstanceStateName::Stopping) => InstanceState::Stopping,
        Some(InstanceStateName::Stopped) => InstanceState::Stopped,
        Some(InstanceStateName::ShuttingDown) => InstanceState::ShuttingDown,
        Some(InstanceStateName::Terminated) => InstanceState::Terminated,
        _ => InstanceState::Pending,
    }
}
