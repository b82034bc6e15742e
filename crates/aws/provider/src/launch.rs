//! Buys one machine for one claim.
//!
//! Each claim has a fleet of its own: a fleet has one client token and one set of tags, so a shared one could not
//! tell after a crash which machine is whose.

mod addresses;
mod answer;
mod fleet;
mod offers;
mod shortage;
mod template;
mod template_store;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use backon::BackoffBuilder;
use jiff::SignedDuration;
use joiner_model::cloud::{CLAIM_TAG, CloudError, CloudReply, ErrorKind, Launch, LaunchOutcome};
use joiner_model::{Labels, NodeClass, UnavailableOffering};
use tokio::sync::Semaphore;

use self::addresses::{Addresses, Demand};
pub(crate) use self::fleet::{Choice, fleet_request};
use self::offers::Offer;
pub(crate) use self::template::{Template, Variant};
use crate::error::{failed, invalid};
use crate::memo::Memo;
use crate::session::during;
use crate::{Aws, lock, tags};

const ACTION: &str = "ec2:CreateFleet";
/// Enough to use EC2's whole rate when a call takes several seconds.
const AT_ONCE: usize = 32;
/// After this long a template may be swept, unless a launch has asked for it again.
const TEMPLATE_LIFETIME: Duration = Duration::from_mins(10);
/// Longer than a launch waits in line, or a claim for its launch.
const MEMORY: Duration = Duration::from_mins(30);

pub(crate) struct Launches {
    pub addresses: Addresses,
    pub templates: Memo<()>,
    turns: Semaphore,
    /// By token, the orders that got no answer. They are sent again unchanged, so that EC2 recognises them.
    unanswered: Mutex<HashMap<String, (Instant, Arc<Order>)>>,
    /// When each was last found, for launches that were waiting in line at the time.
    recently_unavailable: Mutex<BTreeMap<UnavailableOffering, Instant>>,
}

impl Default for Launches {
    fn default() -> Self {
        Self {
            addresses: Addresses::default(),
            templates: Memo::new(TEMPLATE_LIFETIME),
            turns: Semaphore::new(AT_ONCE),
            unanswered: Mutex::default(),
            recently_unavailable: Mutex::default(),
        }
    }
}

/// All that a fleet request is made from.
struct Order {
    class: Arc<NodeClass>,
    choices: Vec<Choice>,
    templates: Vec<Arc<Template>>,
    tags: Labels,
    /// Taken from each subnet of the choices until EC2 answers.
    demand: Demand,
    /// For the zones that were left out for want of addresses.
    full_zones: Vec<UnavailableOffering>,
}

impl Aws {
    pub(crate) async fn launch(&self, launch: &Launch) -> CloudReply {
        let asked = Instant::now();
        let _turn = self.launches.turns.acquire().await;
        let mut waited = asked.elapsed();
        let earlier = lock(&self.launches.unanswered).remove(&launch.token).map(|(_, order)| order);
        let outcome = match earlier {
            Some(order) => self.place(order, &launch.token, true, &mut waited).await,
            None => match self.order(launch, asked).await {
                Ok(order) => self.place(Arc::new(order), &launch.token, false, &mut waited).await,
                Err(outcome) => outcome,
            },
        };
        CloudReply::Launch { outcome, waited: SignedDuration::try_from(waited).unwrap_or_default() }
    }

    async fn order(&self, launch: &Launch, asked: Instant) -> Result<Order, LaunchOutcome> {
        let class = &launch.class;
        let news: Vec<_> = (lock(&self.launches.recently_unavailable).iter())
            .filter(|(_, found)| **found > asked)
            .map(|(unavailable, _)| unavailable.clone())
            .collect();
        let refused = |error| LaunchOutcome::Refused { error, token_spent: false };
        let unasked = |unavailable_offerings, error| LaunchOutcome::NoCapacity {
            unavailable_offerings,
            error,
            token_spent: false,
        };
        let offers = self.offers(launch, &news).await.map_err(refused)?;
        let Some(best) = offers.first() else {
            return Err(unasked(
                news,
                invalid("InsufficientCapacity", "other launches just found no capacity for these types"),
            ));
        };
        let demand = demand(class, best);
        let mut choices = Vec::new();
        let mut templates = Vec::<Arc<Template>>::new();
        let mut subnets = BTreeMap::new();
        for Offer { candidate, offering, template } in &offers {
            let take = || self.launches.addresses.take(&class.status.subnets, &offering.zone, demand);
            let Some(subnet) = subnets.entry(&offering.zone).or_insert_with(take) else { continue };
            let choice = Choice::new(&candidate.instance_type, subnet, template);
            choices.push(Choice { price_overlaid: offering.price_overlaid, ..choice });
            if !templates.iter().any(|known| known.name == template.name) {
                templates.push(Arc::clone(template));
            }
        }
        let full: Vec<_> =
            subnets.iter().filter(|(_, subnet)| subnet.is_none()).map(|(zone, _)| zone.as_str()).collect();
        let full_zones = full.iter().map(|zone| unavailable_zone(class, zone)).collect();
        if choices.is_empty() {
            let message = format!("no subnet of {} in {} has a free address", class.name, full.join(", "));
            return Err(unasked(full_zones, invalid("InsufficientFreeAddressesInSubnet", message)));
        }
        let mut tags = tags::of_pool(&self.settings.cluster_name, class, launch.claim.pool().unwrap_or_default());
        tags.insert(CLAIM_TAG.to_owned(), launch.claim.name.clone());
        Ok(Order { class: Arc::clone(class), choices, templates, tags, demand, full_zones })
    }

    /// Sends the order until EC2 answers it or the retries run out. It is `in_doubt` once a call may have bought.
    async fn place(&self, order: Arc<Order>, token: &str, mut in_doubt: bool, waited: &mut Duration) -> LaunchOutcome {
        let mut delays = self.session.limits.backoff().build();
        let error = loop {
            let (error, sent) = match self.ensure_templates(&order, waited).await {
                Err(error) => (error, false),
                Ok(()) => {
                    timed(waited, self.session.limits.wait(ACTION)).await;
                    let request = fleet_request(&self.session.ec2, &order.class, &order.choices, &order.tags);
                    match Box::pin(request.client_token(token).send()).await {
                        Ok(output) => return self.read_fleet(&order, &output),
                        Err(error) => (during(ACTION, failed(error)), true),
                    }
                }
            };
            let lost_template = sent && self.forget_lost_templates(&order, &error.code);
            let unanswered =
                sent && error.kind == ErrorKind::Unavailable && shortage::Shortage::of(&error.code).is_none();
            in_doubt |= unanswered;
            match delays.next().filter(|_| lost_template || unanswered || error.kind == ErrorKind::Throttled) {
                Some(delay) if error.kind == ErrorKind::Throttled => timed(waited, tokio::time::sleep(delay)).await,
                Some(delay) => tokio::time::sleep(delay).await,
                None => break error,
            }
        };
        if error.code == "IdempotentParameterMismatch" {
            self.release_addresses(&order, None);
            return LaunchOutcome::TokenMismatch;
        }
        if !in_doubt {
            return self.read_refusal(&order, error);
        }
        let mut unanswered = lock(&self.launches.unanswered);
        unanswered.retain(|_, (since, _)| since.elapsed() < MEMORY);
        unanswered.insert(token.to_owned(), (Instant::now(), order));
        LaunchOutcome::Unknown(error)
    }

    async fn ensure_templates(&self, order: &Order, waited: &mut Duration) -> Result<(), CloudError> {
        let all = futures::future::try_join_all(order.templates.iter().map(|template| self.ensure_template(template)));
        timed(waited, all).await.map(drop)
    }

    /// Karpenter or a sweep may have deleted a template, or EC2 may not know of a new one yet.
    fn forget_lost_templates(&self, order: &Order, code: &str) -> bool {
        let lost = code.starts_with("InvalidLaunchTemplate") && code.contains("NotFound");
        order.templates.iter().filter(|_| lost).for_each(|template| self.launches.templates.forget(&template.name));
        lost
    }
}

async fn timed<T>(total: &mut Duration, future: impl Future<Output = T>) -> T {
    let started = Instant::now();
    let output = future.await;
    *total += started.elapsed();
    output
}

fn demand(class: &NodeClass, offer: &Offer) -> Demand {
    let layout = template::layout(class, offer.template.variant.efa_interfaces);
    let addressed = layout.iter().filter(|interface| !interface.is_efa_only()).count() as i64;
    let in_prefixes = if offer.template.ipv6 { 0 } else { 16 * i64::from(class.spec.ip_prefix_count.unwrap_or(0)) };
    Demand { at_launch: addressed * (1 + in_prefixes), for_pods: offer.candidate.capacity.pods }
}

/// Another class may have other subnets in the zone.
fn unavailable_zone(class: &NodeClass, zone: &str) -> UnavailableOffering {
    UnavailableOffering {
        zone: Some(zone.to_owned()),
        node_class: Some(class.name.clone()),
        ..UnavailableOffering::default()
    }
}
