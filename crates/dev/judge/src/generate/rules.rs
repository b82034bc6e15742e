//! Makes a random pod template: its requests and its scheduling rules.

use joiner_model::keys;

use super::{DAEMON, Generator, INSTANCE_CPU, MIB, TEAM, labels};
use crate::case::{
    Amounts, BETA_ZONE, FOREIGN_DEVICES, NAMESPACES, NODE_NAME, NVIDIA_DEVICES, Operator,
    PodSelector, PodTerm, Port, RACK, RequestStyle, Requirement, Spread, TOPOLOGY_KEYS, Template,
    Toleration, ZONES,
};
use crate::filters::Plugin;
use crate::supply::TYPES;

impl Generator {
    pub(super) fn template(&mut self, app: &str) -> Template {
        let mut template = Template {
            namespace: NAMESPACES[usize::from(self.one_in(8))].to_owned(),
            labels: labels(&[("app", app), ("version", "new")]),
            requests: Amounts([self.pick(&[300, 500, 900]), 256 * MIB, 0, 1]),
            priority_class: self.maybe(5, |it| it.pick(&["low", "high"]).to_owned()),
            ports: self.ports(),
            disk: self.inline_disk(),
            ..Template::default()
        };
        let is_exposed = template.ports.iter().all(|port| port.address == "0.0.0.0");
        template.host_network = !template.ports.is_empty() && is_exposed && self.one_in(3);
        if self.uses(Plugin::NodeResourcesFit) {
            self.add_requests(&mut template);
        }
        if self.uses(Plugin::TaintToleration) {
            template.tolerations = self.few(Self::toleration);
        }
        if self.uses(Plugin::NodeUnschedulable) && self.one_in(3) {
            let key = Some(keys::UNSCHEDULABLE_TAINT.to_owned());
            template.tolerations.push(Toleration {
                key,
                ..Toleration::default()
            });
        }
        if self.uses(Plugin::NodeAffinity) {
            self.add_node_affinity(&mut template);
        }
        if self.uses(Plugin::PodTopologySpread) {
            template.spreads = self.few(|it| it.spread(app));
            template.spreads.dedup_by(|a, b| a.key == b.key);
        }
        if self.uses(Plugin::InterPodAffinity) {
            let (attracts, repels) = self.pick(&[
                (true, false),
                (false, true),
                (true, false),
                (false, true),
                (true, true),
            ]);
            if attracts {
                template.affinity = self.few(|it| it.pod_term(app));
            }
            if repels {
                template.anti_affinity = self.few(|it| it.pod_term(app));
            }
        }
        if self.uses(Plugin::DynamicResources) {
            let class = self.pick(&[NVIDIA_DEVICES, NVIDIA_DEVICES, FOREIGN_DEVICES]);
            template.devices = Some((class.to_owned(), self.pick(&[1, 1, 1, 2])));
        }
        template
    }

    pub(super) fn daemon_anti_affinity(&mut self) -> Vec<PodTerm> {
        let repels = self.uses(Plugin::InterPodAffinity) && self.one_in(4);
        let term = repels.then(|| PodTerm {
            key: self.topology_key(),
            selector: PodSelector {
                requirements: vec![Requirement::new(
                    "app",
                    Operator::In,
                    &[self.pick(self.apps)],
                )],
                ..PodSelector::default()
            },
            ..PodTerm::default()
        });
        term.into_iter().collect()
    }

    fn add_requests(&mut self, template: &mut Template) {
        use RequestStyle::{InitContainer, LimitsOnly, Overhead, PodLevel, Sidecar};
        // A GPU is offered by the device plugin or to claims, and never to both.
        let gpus = !self.plugins.contains(&Plugin::DynamicResources) && self.one_in(6);
        // Some of these fill a node to the last millicore, and some miss by one.
        let cpu = self.pick(&[0, 300, 950, 1000, 1900, 1901, 1930, 1931, 3500, 3920, 5000]);
        template.requests = Amounts([
            cpu,
            self.pick(&[0, 256, 2048, 4096, 9000]) * MIB,
            gpus.into(),
            1,
        ]);
        if cpu > 0 {
            template.request_style = self.maybe(2, |it| {
                it.pick(&[LimitsOnly, InitContainer, Sidecar, PodLevel, Overhead])
            });
        }
    }

    pub(super) fn ports(&mut self) -> Vec<Port> {
        let port = self.uses(Plugin::NodePorts).then(|| Port {
            number: self.pick(&[80, 80, 443]),
            protocol: self.pick(&["TCP", "TCP", "UDP"]).to_owned(),
            address: self
                .pick(&["0.0.0.0", "0.0.0.0", "127.0.0.1", "127.0.0.2"])
                .to_owned(),
        });
        port.into_iter().collect()
    }

    fn toleration(&mut self) -> Toleration {
        let key = self.pick(&[Some("dedicated"), Some("dedicated"), Some("special"), None]);
        Toleration {
            key: key.map(str::to_owned),
            value: key
                .and(self.pick(&[None, None, Some(""), Some("x")]))
                .map(str::to_owned),
            effect: self
                .pick(&[None, None, Some("NoSchedule"), Some("NoExecute")])
                .map(str::to_owned),
        }
    }

    fn add_node_affinity(&mut self, template: &mut Template) {
        match self.rng.u32(..6) {
            0 | 1 => {
                let zone = self.pick(&ZONES);
                let pairs = [
                    (keys::ZONE, zone),
                    (keys::ZONE, zone),
                    (TEAM, "red"),
                    (RACK, "2"),
                    (keys::INITIALIZED, "true"),
                ];
                template.node_selector = labels(&[self.pick(&pairs)]);
            }
            2 => template.preferred_node_term = vec![self.label_requirement()],
            _ => template.node_terms = self.few(|it| it.few(Self::node_requirement)),
        }
    }

    fn node_requirement(&mut self) -> Requirement {
        if self.case.nodes.is_empty() || !self.one_in(5) {
            return self.label_requirement();
        }
        let key = self.pick(&[NODE_NAME, keys::HOSTNAME]);
        let operator = self.pick(&[Operator::In, Operator::NotIn]);
        let node = &self.case.nodes[self.rng.usize(..self.case.nodes.len())];
        Requirement::new(key, operator, node.label(key).as_slice())
    }

    pub(super) fn label_requirement(&mut self) -> Requirement {
        let operator = self.pick(&[Operator::In, Operator::In, Operator::NotIn]);
        match self.rng.u32(..10) {
            0..3 => Requirement::new(
                self.pick(&[keys::ZONE, keys::ZONE, BETA_ZONE]),
                operator,
                &self.some(&ZONES),
            ),
            3 => Requirement::new(keys::ARCH, operator, &["amd64"]),
            4 => Requirement::new(keys::CAPACITY_TYPE, operator, &["on-demand"]),
            5 => Requirement::new(keys::INSTANCE_TYPE, operator, &self.some(&TYPES)),
            6 => Requirement::new(RACK, operator, &self.some(&["1", "2", "3"])),
            7 => Requirement::new(TEAM, operator, &["red"]),
            8 => Requirement::new(
                self.pick(&[RACK, TEAM]),
                self.pick(&[Operator::Exists, Operator::DoesNotExist]),
                &[],
            ),
            _ => {
                let (key, bound) = self.pick(&[
                    (INSTANCE_CPU, "2"),
                    (INSTANCE_CPU, "4"),
                    (RACK, "1"),
                    (RACK, "2"),
                ]);
                Requirement::new(key, self.pick(&[Operator::Gt, Operator::Lt]), &[bound])
            }
        }
    }

    fn topology_key(&mut self) -> String {
        let keys = if self.one_in(3) {
            &TOPOLOGY_KEYS[..]
        } else {
            &TOPOLOGY_KEYS[..2]
        };
        self.pick(keys).to_owned()
    }

    fn pod_selector(&mut self, own: &str) -> PodSelector {
        let other = self.pick(self.apps);
        let requirement = match self.rng.u32(..20) {
            0 => None,
            1 => Some((Operator::NotIn, vec![own])),
            2 | 5 | 11 if !self.case.daemons.is_empty() => Some((Operator::In, vec![DAEMON])),
            12 if !self.case.daemons.is_empty() => Some((Operator::In, vec![own, DAEMON])),
            2..5 => Some((Operator::In, vec![own, other])),
            5..11 => Some((Operator::In, vec![other])),
            _ => Some((Operator::In, vec![own])),
        };
        PodSelector {
            requirements: requirement
                .map(|(operator, apps)| Requirement::new("app", operator, &apps))
                .into_iter()
                .collect(),
            same: self
                .maybe(6, |_| "version".to_owned())
                .into_iter()
                .collect(),
            different: Vec::new(),
        }
    }

    fn spread(&mut self, own: &str) -> Spread {
        let preferred = self.one_in(6);
        Spread {
            key: self.topology_key(),
            selector: self.pod_selector(own),
            max_skew: self.pick(&[1, 1, 2]),
            min_domains: self
                .maybe(6, |it| it.rng.usize(2..5))
                .filter(|_| !preferred),
            ignores_affinity: self.one_in(5),
            honors_taints: self.one_in(4),
            preferred,
        }
    }

    fn pod_term(&mut self, own: &str) -> PodTerm {
        let mut selector = self.pod_selector(own);
        if selector.same.is_empty() && self.one_in(12) {
            selector.different.push("version".to_owned());
        }
        let namespace_selector = self.maybe(8, |it| {
            let tier = it.maybe(2, |it| {
                Requirement::new("tier", Operator::In, &[it.pick(&NAMESPACES)])
            });
            tier.into_iter().collect()
        });
        PodTerm {
            key: self.topology_key(),
            selector,
            namespaces: self
                .maybe(8, |it| it.pick(&NAMESPACES).to_owned())
                .into_iter()
                .collect(),
            namespace_selector,
            preferred: self.one_in(6),
        }
    }
}
