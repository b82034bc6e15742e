//! What security groups and network ACLs let through.

use ipnet::Ipv4Net;

use crate::policy::Answer;
use crate::{Fact, NetworkFacts, SecurityGroupFacts, SecurityGroupRule, SubnetFacts, Traffic, UnknownFact};

/// Ports that both Linux and Windows may send from.
const EPHEMERAL: [Port; 2] = [Port::Tcp(49152), Port::Tcp(60999)];

/// Why traffic is not known to arrive.
#[derive(Debug, Clone)]
pub(super) enum Stop {
    Blocked(String),
    Unknown(UnknownFact),
}

impl From<&UnknownFact> for Stop {
    fn from(gap: &UnknownFact) -> Self {
        Self::Unknown(gap.clone())
    }
}

impl From<UnknownFact> for Stop {
    fn from(gap: UnknownFact) -> Self {
        Self::Unknown(gap)
    }
}

pub(super) type Passage = Result<(), Stop>;

pub(super) fn unsure<T>(reason: impl Into<String>) -> Result<T, Stop> {
    Err(UnknownFact::new(reason).into())
}

/// One step that blocks settles it, even if another is not known.
pub(super) fn all(steps: impl IntoIterator<Item = Passage>) -> Passage {
    let gravity = |stop: &Stop| match stop {
        Stop::Blocked(_) => 0,
        Stop::Unknown(gap) => 1 + u8::from(gap.permission.is_none()),
    };
    steps.into_iter().filter_map(Result::err).min_by_key(gravity).map_or(Ok(()), Err)
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Port {
    Tcp(i32),
    Udp(i32),
}

impl Port {
    fn is_in(self, traffic: &Traffic) -> bool {
        match (self, traffic) {
            (Self::Tcp(port), Traffic::Tcp(ports)) | (Self::Udp(port), Traffic::Udp(ports)) => ports.contains(&port),
            _ => *traffic == Traffic::All,
        }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Tcp(port) => write!(f, "TCP {port}"),
            Self::Udp(port) => write!(f, "UDP {port}"),
        }
    }
}

/// One end of a connection. The internet has neither subnets nor groups.
#[derive(Debug, Clone, Default)]
pub(super) struct End<'a> {
    pub name: &'a str,
    pub subnets: Vec<&'a SubnetFacts>,
    pub groups: Vec<&'a SecurityGroupFacts>,
}

impl<'a> End<'a> {
    pub fn internet() -> Self {
        Self { name: "the internet", ..Self::default() }
    }

    pub fn nodes(network: &'a NetworkFacts, subnets: Vec<&'a SubnetFacts>) -> Fact<Self> {
        let groups: Vec<_> = network.groups.as_ref()?.iter().collect();
        if groups.is_empty() || subnets.is_empty() {
            return Err(UnknownFact::new("the class selects no subnet or no security group"));
        }
        Ok(Self { name: "the nodes", subnets, groups })
    }

    /// Something else in the VPC, by the ids of its subnets and groups.
    pub fn within(network: &'a NetworkFacts, name: &'a str, subnets: &[String], groups: &[String]) -> Fact<Self> {
        let subnets: Vec<_> = network.vpc_subnets.as_ref()?.iter().filter(|it| subnets.contains(&it.id)).collect();
        let groups: Vec<_> = network.other_groups.as_ref()?.iter().filter(|it| groups.contains(&it.id)).collect();
        if subnets.is_empty() || groups.is_empty() {
            return Err(UnknownFact::new(format!(
                "{name} is not in the nodes' VPC, and paths beyond it are not traced"
            )));
        }
        Ok(Self { name, subnets, groups })
    }

    fn ranges(&self) -> Vec<Ipv4Net> {
        let ranges = self.subnets.iter().filter_map(|subnet| subnet.range);
        if self.subnets.is_empty() { vec![Ipv4Net::default()] } else { ranges.collect() }
    }
}

/// How much of `peer` lies in `range`. No part of the internet lies in a private range.
fn covers(range: Ipv4Net, peer: Ipv4Net) -> Answer {
    let is_private = range.addr().is_private() || range.addr().octets()[0] == 100;
    if range.contains(&peer) {
        Answer::Yes
    } else if peer.contains(&range) && !(peer.prefix_len() == 0 && is_private) {
        Answer::Maybe
    } else {
        Answer::No
    }
}

/// Sure only if the answer is the same for each of the peer's ranges.
fn agreed(answers: impl Iterator<Item = Answer>) -> Answer {
    answers.reduce(|one, other| if one == other { one } else { Answer::Maybe }).unwrap_or(Answer::Yes)
}

fn passage(answer: Answer, filter: &str, what: &str) -> Passage {
    match answer {
        Answer::Yes => Ok(()),
        Answer::Maybe => unsure(format!("{filter} allows {what} for some addresses only")),
        Answer::No => Err(Stop::Blocked(format!("{filter} does not allow {what}"))),
    }
}

fn groups_pass(own: &End, egress: bool, port: Port, peer: &End) -> Passage {
    if own.groups.is_empty() {
        return Ok(());
    }
    let rules = own.groups.iter().flat_map(|group| if egress { &group.egress } else { &group.ingress });
    let rules: Vec<&SecurityGroupRule> = rules.filter(|rule| port.is_in(&rule.traffic)).collect();
    if rules.iter().any(|rule| peer.groups.iter().any(|group| rule.groups.contains(&group.id))) {
        return Ok(());
    }
    let least = if rules.iter().any(|rule| rule.has_prefix_list) { Answer::Maybe } else { Answer::No };
    let ranges = || rules.iter().flat_map(|rule| &rule.ranges);
    let answer =
        agreed(peer.ranges().into_iter().map(|peer| ranges().map(|it| covers(*it, peer)).fold(least, Answer::max)));
    let ids: Vec<_> = own.groups.iter().map(|group| group.id.as_str()).collect();
    let what = format!("{port} {} {}", if egress { "to" } else { "from" }, peer.name);
    passage(answer, &format!("the security group {}", ids.join(" or ")), &what)
}

/// An ACL does not filter within its subnet, and it does not let replies through by itself.
fn acl_passes(network: &NetworkFacts, subnet: &SubnetFacts, egress: bool, port: Port, peer: &End) -> Passage {
    let Some(acl) = network.acls.as_ref()?.iter().find(|acl| acl.subnets.contains(&subnet.id)) else {
        return unsure(format!("EC2 shows no network ACL for {}", subnet.id));
    };
    let ask = |egress: bool, port: Port| {
        let mut rules: Vec<_> = acl.rules.iter().filter(|it| it.egress == egress && port.is_in(&it.traffic)).collect();
        rules.sort_by_key(|rule| rule.number);
        let one = |peer: Ipv4Net| {
            let whole = rules.iter().position(|rule| covers(rule.range, peer) == Answer::Yes).unwrap_or(rules.len());
            match rules.get(whole).is_some_and(|rule| rule.allows) {
                true => Answer::Yes,
                false => rules[..whole]
                    .iter()
                    .filter(|it| it.allows)
                    .map(|it| covers(it.range, peer))
                    .fold(Answer::No, Answer::max),
            }
        };
        let answer = agreed(peer.ranges().into_iter().filter(|range| Some(*range) != subnet.range).map(one));
        let what = format!("{port} {} {}", if egress { "to" } else { "from" }, peer.name);
        passage(answer, &format!("the network ACL {}", acl.id), &what)
    };
    all([ask(egress, port)].into_iter().chain(EPHEMERAL.map(|reply| ask(!egress, reply))))
}

pub(super) fn groups_between(from: &End, port: Port, to: &End) -> Passage {
    all([groups_pass(from, true, port, to), groups_pass(to, false, port, from)])
}

/// Through the groups and ACLs of both ends. The server may be in only some of its subnets.
pub(super) fn between(network: &NetworkFacts, from: &End, port: Port, to: &End) -> Passage {
    let leaves = from.subnets.iter().map(|subnet| acl_passes(network, subnet, true, port, to));
    let arrivals: Vec<_> = to.subnets.iter().map(|subnet| acl_passes(network, subnet, false, port, from)).collect();
    let arrives = match all(arrivals.iter().cloned()) {
        Err(Stop::Blocked(why)) if arrivals.iter().any(Result::is_ok) => unsure(why),
        other => other,
    };
    all([groups_between(from, port, to), arrives].into_iter().chain(leaves))
}
