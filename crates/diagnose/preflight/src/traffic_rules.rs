//! Works out what traffic security groups and network ACLs let through.

use ipnet::Ipv4Net;

use crate::policy::Tristate;
use crate::{
    Fact, NetworkFacts, SecurityGroupFacts, SecurityGroupRule, SubnetFacts, Traffic, UnknownFact,
};

/// Two ephemeral ports that both Linux and Windows may send from. A network ACL must let replies
/// reach them.
const EPHEMERAL: [TrafficPort; 2] = [TrafficPort::Tcp(49152), TrafficPort::Tcp(60999)];

/// Why traffic is not known to arrive.
#[derive(Debug, Clone)]
pub(super) enum PathError {
    Blocked(String),
    /// The route is through an internet gateway, which carries only public addresses.
    NoPublicAddress(String),
    Unknown(UnknownFact),
}

impl PathError {
    /// Puts `prefix` before the reason for which the path is blocked.
    pub(super) fn prefixed(self, prefix: &str) -> Self {
        match self {
            Self::Blocked(why) => Self::Blocked(format!("{prefix}{why}")),
            Self::NoPublicAddress(why) => Self::NoPublicAddress(format!("{prefix}{why}")),
            Self::Unknown(_) => self,
        }
    }
}

impl From<&UnknownFact> for PathError {
    fn from(unknown: &UnknownFact) -> Self {
        Self::Unknown(unknown.clone())
    }
}

impl From<UnknownFact> for PathError {
    fn from(unknown: UnknownFact) -> Self {
        Self::Unknown(unknown)
    }
}

/// Whether traffic is known to arrive.
pub(super) type Reachability = Result<(), PathError>;

pub(super) fn unsure<T>(reason: impl Into<String>) -> Result<T, PathError> {
    Err(UnknownFact::new(reason).into())
}

/// Combines the steps of a path. One step that blocks decides the result, even if another is
/// unknown.
pub(super) fn all(steps: impl IntoIterator<Item = Reachability>) -> Reachability {
    let severity = |stop: &PathError| match stop {
        PathError::Blocked(_) | PathError::NoPublicAddress(_) => 0,
        PathError::Unknown(unknown) => 1 + u8::from(unknown.permission.is_none()),
    };
    steps
        .into_iter()
        .filter_map(Result::err)
        .min_by_key(severity)
        .map_or(Ok(()), Err)
}

/// A destination port, with its protocol.
#[derive(Debug, Clone, Copy)]
pub(super) enum TrafficPort {
    Tcp(i32),
    Udp(i32),
}

impl TrafficPort {
    fn is_in(self, traffic: &Traffic) -> bool {
        match (self, traffic) {
            (Self::Tcp(port), Traffic::Tcp(ports)) | (Self::Udp(port), Traffic::Udp(ports)) => {
                ports.contains(&port)
            }
            _ => *traffic == Traffic::All,
        }
    }
}

impl std::fmt::Display for TrafficPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(port) => write!(f, "TCP {port}"),
            Self::Udp(port) => write!(f, "UDP {port}"),
        }
    }
}

/// One end of a connection. The internet has neither subnets nor security groups.
#[derive(Debug, Clone, Default)]
pub(super) struct Peer<'a> {
    pub name: &'a str,
    pub subnets: Vec<&'a SubnetFacts>,
    pub groups: Vec<&'a SecurityGroupFacts>,
}

impl<'a> Peer<'a> {
    pub fn internet() -> Self {
        Self {
            name: "the internet",
            ..Self::default()
        }
    }

    pub fn nodes(network: &'a NetworkFacts, subnets: Vec<&'a SubnetFacts>) -> Fact<Self> {
        let groups: Vec<_> = network.groups.as_ref()?.iter().collect();
        if groups.is_empty() || subnets.is_empty() {
            return Err(UnknownFact::new(
                "the class selects no subnet or no security group",
            ));
        }
        Ok(Self {
            name: "the nodes",
            subnets,
            groups,
        })
    }

    /// Returns another end in the VPC, from the ids of its subnets and security groups.
    pub fn within(
        network: &'a NetworkFacts,
        name: &'a str,
        subnets: &[String],
        groups: &[String],
    ) -> Fact<Self> {
        let subnets: Vec<_> = network
            .vpc_subnets
            .as_ref()?
            .iter()
            .filter(|it| subnets.contains(&it.id))
            .collect();
        let groups: Vec<_> = network
            .other_groups
            .as_ref()?
            .iter()
            .filter(|it| groups.contains(&it.id))
            .collect();
        if subnets.is_empty() || groups.is_empty() {
            return Err(UnknownFact::new(format!(
                "{name} is not in the nodes' VPC, and paths beyond it are not traced"
            )));
        }
        Ok(Self {
            name,
            subnets,
            groups,
        })
    }

    fn ranges(&self) -> Vec<Ipv4Net> {
        let ranges = self.subnets.iter().filter_map(|subnet| subnet.range);
        if self.subnets.is_empty() {
            vec![Ipv4Net::default()]
        } else {
            ranges.collect()
        }
    }
}

/// Whether all, some or none of `peer` lies in `range`. No part of the internet lies in a private
/// range.
fn covers(range: Ipv4Net, peer: Ipv4Net) -> Tristate {
    let is_private = range.addr().is_private() || range.addr().octets()[0] == 100;
    if range.contains(&peer) {
        Tristate::Yes
    } else if peer.contains(&range) && !(peer.prefix_len() == 0 && is_private) {
        Tristate::Maybe
    } else {
        Tristate::No
    }
}

/// Combines the answers for a peer's ranges. The result is `Maybe` unless they all agree.
fn agreed(answers: impl Iterator<Item = Tristate>) -> Tristate {
    answers
        .reduce(|one, other| if one == other { one } else { Tristate::Maybe })
        .unwrap_or(Tristate::Yes)
}

fn reachability(answer: Tristate, filter: &str, what: &str) -> Reachability {
    match answer {
        Tristate::Yes => Ok(()),
        Tristate::Maybe => unsure(format!("{filter} allows {what} for some addresses only")),
        Tristate::No => Err(PathError::Blocked(format!(
            "{filter} does not allow {what}"
        ))),
    }
}

fn groups_pass(own: &Peer, egress: bool, port: TrafficPort, peer: &Peer) -> Reachability {
    if own.groups.is_empty() {
        return Ok(());
    }
    let rules = own.groups.iter().flat_map(|group| {
        if egress {
            &group.egress
        } else {
            &group.ingress
        }
    });
    let rules: Vec<&SecurityGroupRule> = rules.filter(|rule| port.is_in(&rule.traffic)).collect();
    if rules.iter().any(|rule| {
        peer.groups
            .iter()
            .any(|group| rule.groups.contains(&group.id))
    }) {
        return Ok(());
    }
    let least = if rules.iter().any(|rule| rule.has_prefix_list) {
        Tristate::Maybe
    } else {
        Tristate::No
    };
    let ranges = || rules.iter().flat_map(|rule| &rule.ranges);
    let answer = agreed(peer.ranges().into_iter().map(|peer| {
        ranges()
            .map(|it| covers(*it, peer))
            .fold(least, Tristate::max)
    }));
    let ids: Vec<_> = own.groups.iter().map(|group| group.id.as_str()).collect();
    let what = format!(
        "{port} {} {}",
        if egress { "to" } else { "from" },
        peer.name
    );
    reachability(
        answer,
        &format!("the security group {}", ids.join(" or ")),
        &what,
    )
}

/// Checks a subnet's network ACL. An ACL does not filter within its subnet, and it is stateless, so
/// the replies are checked too.
fn acl_passes(
    network: &NetworkFacts,
    subnet: &SubnetFacts,
    egress: bool,
    port: TrafficPort,
    peer: &Peer,
) -> Reachability {
    let Some(acl) = network
        .acls
        .as_ref()?
        .iter()
        .find(|acl| acl.subnets.contains(&subnet.id))
    else {
        return unsure(format!("EC2 shows no network ACL for {}", subnet.id));
    };
    let ask = |egress: bool, port: TrafficPort| {
        let mut rules: Vec<_> = acl
            .rules
            .iter()
            .filter(|it| it.egress == egress && port.is_in(&it.traffic))
            .collect();
        rules.sort_by_key(|rule| rule.number);
        let one = |peer: Ipv4Net| {
            let whole = rules
                .iter()
                .position(|rule| covers(rule.range, peer) == Tristate::Yes)
                .unwrap_or(rules.len());
            if rules.get(whole).is_some_and(|rule| rule.allows) {
                return Tristate::Yes;
            }
            let partial_allows = rules[..whole].iter().filter(|rule| rule.allows);
            partial_allows
                .map(|rule| covers(rule.range, peer))
                .fold(Tristate::No, Tristate::max)
        };
        let answer = agreed(
            peer.ranges()
                .into_iter()
                .filter(|range| Some(*range) != subnet.range)
                .map(one),
        );
        let what = format!(
            "{port} {} {}",
            if egress { "to" } else { "from" },
            peer.name
        );
        reachability(answer, &format!("the network ACL {}", acl.id), &what)
    };
    all([ask(egress, port)]
        .into_iter()
        .chain(EPHEMERAL.map(|reply| ask(!egress, reply))))
}

pub(super) fn groups_between(from: &Peer, port: TrafficPort, to: &Peer) -> Reachability {
    all([
        groups_pass(from, true, port, to),
        groups_pass(to, false, port, from),
    ])
}

/// Checks the security groups and network ACLs of both ends. The server may be in only some of its
/// subnets, so it is not certain to be blocked unless all of them block it.
pub(super) fn between(
    network: &NetworkFacts,
    from: &Peer,
    port: TrafficPort,
    to: &Peer,
) -> Reachability {
    let leaves = from
        .subnets
        .iter()
        .map(|subnet| acl_passes(network, subnet, true, port, to));
    let arrivals: Vec<_> = to
        .subnets
        .iter()
        .map(|subnet| acl_passes(network, subnet, false, port, from))
        .collect();
    let arrives = match all(arrivals.iter().cloned()) {
        Err(PathError::Blocked(why)) if arrivals.iter().any(Result::is_ok) => unsure(why),
        other => other,
    };
    all([groups_between(from, port, to), arrives]
        .into_iter()
        .chain(leaves))
}
