//! Launches the instances of one or more alike NodeClaims, with an instant `CreateFleet`.
//!
//! The engine decides which NodeClaims share a fleet, because it must store that before the call.
//!
//! Nothing about a NodeClaim is kept here between calls. A request that got no response goes back
//! to the engine, which decides whether to repeat it.

mod addresses;
mod fleet;
mod offerings;
mod response;
mod shortage;
mod template;
mod template_store;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use jiff::SignedDuration;
use joiner_model::cloud::{CloudError, CloudReply, ErrorKind, Launch, LaunchOutcome, SentRequest};
use joiner_model::{Labels, NodeClass, UnavailableOffering};
use tokio::sync::Semaphore;

use self::addresses::{AddressDemand, SubnetAddresses};
pub(crate) use self::fleet::{FleetOverride, create_fleet};
use self::offerings::FleetOffering;
pub(crate) use self::template::{DesiredTemplate, TemplateVariant};
use crate::error::{failed, invalid};
use crate::session::during;
use crate::ttl_cache::TtlCache;
use crate::{Aws, lock, tags};

const ACTION: &str = "ec2:CreateFleet";
/// This many concurrent launches are enough to use EC2's whole rate when a call takes several
/// seconds.
const MAX_CONCURRENT_LAUNCHES: usize = 32;
/// After this long a launch template may be deleted, unless a launch has asked for it again.
const TEMPLATE_LIFETIME: Duration = Duration::from_mins(10);
/// This is longer than a launch waits for its turn.
const UNAVAILABLE_REMEMBERED_FOR: Duration = Duration::from_mins(30);

/// What concurrent launches share.
pub(crate) struct Launches {
    pub addresses: SubnetAddresses,
    pub templates: TtlCache<()>,
    permits: Semaphore,
    /// When each offering was last found unavailable. Launches that were waiting for their turn
    /// then leave it out.
    recently_unavailable: Mutex<BTreeMap<UnavailableOffering, Instant>>,
}

impl Default for Launches {
    fn default() -> Self {
        Self {
            addresses: SubnetAddresses::default(),
            templates: TtlCache::new(TEMPLATE_LIFETIME),
            permits: Semaphore::new(MAX_CONCURRENT_LAUNCHES),
            recently_unavailable: Mutex::default(),
        }
    }
}

/// Everything that a `CreateFleet` call is built from.
struct FleetRequest {
    class: Arc<NodeClass>,
    overrides: Vec<FleetOverride>,
    templates: Vec<Arc<DesiredTemplate>>,
    tags: Labels,
    /// How many instances are asked for.
    count: usize,
    /// The addresses that one instance needs.
    demand: AddressDemand,
    /// For how many instances addresses are held in each subnet until EC2 responds.
    held: BTreeMap<String, i64>,
    /// The zones that were left out because they have no free addresses.
    full_zones: Vec<UnavailableOffering>,
}

impl Aws {
    pub(crate) async fn launch(&self, launch: &Launch) -> CloudReply {
        let asked = Instant::now();
        let _permit = self.launches.permits.acquire().await;
        let earlier = launch
            .sent_before
            .clone()
            .and_then(|sent| sent.0.downcast::<FleetRequest>().ok());
        let limits = &self.session.limits;
        // The first call of a launch has paid for its repeats.
        let paid = if earlier.is_some() { 0 } else { launch.count() };
        limits.wait_for_instances(paid).await;
        let mut waited = asked.elapsed();
        let outcome = match earlier {
            Some(fleet) => {
                self.send_fleet(fleet, &launch.token, true, &mut waited)
                    .await
            }
            None => match self.prepare_fleet(launch, asked).await {
                Ok(fleet) => {
                    self.send_fleet(Arc::new(fleet), &launch.token, false, &mut waited)
                        .await
                }
                Err(outcome) => outcome,
            },
        };
        limits.give_back_instances(match &outcome {
            LaunchOutcome::Launched { instances, .. } => paid.saturating_sub(instances.len()),
            LaunchOutcome::Unknown { .. } => 0,
            _ => paid,
        });
        CloudReply::Launch {
            outcome,
            waited: SignedDuration::try_from(waited).unwrap_or_default(),
        }
    }

    async fn prepare_fleet(
        &self,
        launch: &Launch,
        asked: Instant,
    ) -> Result<FleetRequest, LaunchOutcome> {
        let class = &launch.class;
        let newly_unavailable: Vec<_> = (lock(&self.launches.recently_unavailable).iter())
            .filter(|(_, found)| **found > asked)
            .map(|(unavailable, _)| unavailable)
            .filter(|one| {
                one.node_class
                    .as_ref()
                    .is_none_or(|name| *name == class.name)
            })
            .cloned()
            .collect();
        let refused = |error| LaunchOutcome::Refused {
            error,
            token_spent: false,
        };
        let not_sent = |unavailable_offerings, error| LaunchOutcome::NoCapacity {
            unavailable_offerings,
            error,
            token_spent: false,
        };
        let offers = self
            .offers(launch, &newly_unavailable)
            .await
            .map_err(refused)?;
        let Some(best) = offers.first() else {
            return Err(not_sent(
                newly_unavailable,
                invalid(
                    "InsufficientCapacity",
                    "other launches just found no capacity for these types",
                ),
            ));
        };
        let demand = demand(class, best);
        let mut overrides = Vec::new();
        let mut templates = Vec::<Arc<DesiredTemplate>>::new();
        let mut subnets = BTreeMap::new();
        for FleetOffering {
            candidate,
            offering,
            template,
        } in &offers
        {
            let take = || {
                self.launches
                    .addresses
                    .take(&class.status.subnets, &offering.zone, demand)
            };
            let Some(subnet) = subnets.entry(&offering.zone).or_insert_with(take) else {
                continue;
            };
            let fleet_override = FleetOverride::new(&candidate.instance_type, subnet, template);
            overrides.push(FleetOverride {
                price_overlaid: offering.price_overlaid,
                ..fleet_override
            });
            if !templates.iter().any(|known| known.name == template.name) {
                templates.push(Arc::clone(template));
            }
        }
        let full: Vec<_> = subnets
            .iter()
            .filter(|(_, subnet)| subnet.is_none())
            .map(|(zone, _)| zone.as_str())
            .collect();
        let full_zones = full
            .iter()
            .map(|zone| unavailable_zone(class, zone))
            .collect();
        if overrides.is_empty() {
            let message = format!(
                "no subnet of {} in {} has a free address",
                class.name,
                full.join(", ")
            );
            return Err(not_sent(
                full_zones,
                invalid("InsufficientFreeAddressesInSubnet", message),
            ));
        }
        let mut tags = tags::of_pool(
            &self.settings.cluster_name,
            class,
            launch.claim.pool().unwrap_or_default(),
        );
        tags.extend([launch.tag()]);
        // The whole fleet is expected in its first subnet. Holding as much in its fallbacks would
        // make them look full to other launches.
        let count = launch.count();
        let mut held: BTreeMap<_, _> = (overrides.iter())
            .map(|one| (one.subnet.id.clone(), 1))
            .collect();
        let first = &overrides[0].subnet.id;
        held.insert(first.clone(), count as i64);
        (self.launches.addresses).adjust(first, demand, count as i64 - 1);
        Ok(FleetRequest {
            class: Arc::clone(class),
            overrides,
            templates,
            tags,
            count,
            demand,
            held,
            full_zones,
        })
    }

    /// Sends the request until EC2 responds or the retries run out. `may_have_launched` says that
    /// an earlier call may have launched an instance.
    async fn send_fleet(
        &self,
        fleet: Arc<FleetRequest>,
        token: &str,
        mut may_have_launched: bool,
        waited: &mut Duration,
    ) -> LaunchOutcome {
        let mut delays = self.session.limits.backoff().build();
        let error = loop {
            let (error, sent) = match self.ensure_templates(&fleet, waited).await {
                Err(error) => (error, false),
                Ok(()) => {
                    timed(waited, self.session.limits.wait(ACTION)).await;
                    let request = create_fleet(
                        &self.session.ec2,
                        &fleet.class,
                        &fleet.overrides,
                        &fleet.tags,
                        fleet.count,
                    );
                    match Box::pin(request.client_token(token).send()).await {
                        Ok(output) => return self.read_fleet(&fleet, &output),
                        Err(error) => (during(ACTION, failed(error)), true),
                    }
                }
            };
            let lost_template = sent && self.forget_lost_templates(&fleet, &error.code);
            let unanswered = sent
                && error.kind == ErrorKind::Unavailable
                && shortage::Shortage::of(&error.code).is_none();
            may_have_launched |= unanswered;
            match delays.next() {
                Some(delay) if error.kind == ErrorKind::Throttled => {
                    timed(waited, tokio::time::sleep(delay)).await
                }
                Some(delay) if lost_template || unanswered => tokio::time::sleep(delay).await,
                _ => break error,
            }
        };
        if error.code == "IdempotentParameterMismatch" {
            self.release_addresses(&fleet, &[]);
            return LaunchOutcome::TokenMismatch;
        }
        if !may_have_launched {
            return self.read_refusal(&fleet, error);
        }
        LaunchOutcome::Unknown {
            error,
            sent: Some(SentRequest(fleet)),
        }
    }

    async fn ensure_templates(
        &self,
        fleet: &FleetRequest,
        waited: &mut Duration,
    ) -> Result<(), CloudError> {
        let all = futures::future::try_join_all(
            fleet
                .templates
                .iter()
                .map(|template| self.ensure_template(template)),
        );
        timed(waited, all).await.map(drop)
    }

    /// Forgets the request's launch templates if EC2 could not find one, and returns whether that
    /// was so. Karpenter or garbage collection may have deleted one, or EC2 may not know of a new
    /// one yet.
    fn forget_lost_templates(&self, fleet: &FleetRequest, code: &str) -> bool {
        let lost = code.starts_with("InvalidLaunchTemplate") && code.contains("NotFound");
        if lost {
            for template in &fleet.templates {
                self.launches.templates.forget(&template.name);
            }
        }
        lost
    }
}

async fn timed<T>(total: &mut Duration, future: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let output = future.await;
    *total += started.elapsed();
    output
}

fn demand(class: &NodeClass, offer: &FleetOffering) -> AddressDemand {
    let layout = template::layout(class, offer.template.variant.efa_interfaces);
    let addressed = layout
        .iter()
        .filter(|interface| !interface.is_efa_only())
        .count() as i64;
    let in_prefixes = if offer.template.ipv6 {
        0
    } else {
        16 * i64::from(class.spec.ip_prefix_count.unwrap_or(0))
    };
    AddressDemand {
        at_launch: addressed * (1 + in_prefixes),
        for_pods: offer.candidate.capacity.pods,
    }
}

/// Marks a zone unavailable for this class only, since another class may have other subnets in it.
fn unavailable_zone(class: &NodeClass, zone: &str) -> UnavailableOffering {
    UnavailableOffering {
        zone: Some(zone.to_owned()),
        node_class: Some(class.name.clone()),
        ..UnavailableOffering::default()
    }
}
