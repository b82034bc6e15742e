//! Gives every NodePool a node class, and adds a default pool if the input has none.

use std::collections::HashMap;
use std::sync::Arc;

use joiner_model::{
    ImageFamily, Labels, NodeClass, NodePool, NodeTemplate, Object, Operator, PodSpec, Requirement,
    keys,
};

use super::resolver::Resolver;
use crate::convert::{self, PoolDraft};
use crate::resource::AUTO_MODE;

const AUTO_MODE_INSTANCE_PREFIX: &str = "eks.amazonaws.com/instance-";

impl Resolver {
    pub fn resolve_pools(&mut self, mut pools: Vec<PoolDraft>, default_if_none: bool) {
        let mut classes: HashMap<_, _> = (self.objects.iter())
            .filter_map(|object| match object {
                Object::NodeClass(class) => Some((class.name.clone(), Arc::clone(class))),
                _ => None,
            })
            .collect();
        if pools.is_empty() && default_if_none {
            pools.push(self.default_pool(&classes));
        }
        let given = classes.clone();
        let has_auto_mode = pools.iter().any(|pool| pool.class_group == AUTO_MODE);
        for PoolDraft {
            record: mut pool,
            class_group,
            kubelet,
        } in pools
        {
            let mut class = if class_group == AUTO_MODE {
                self.auto_mode_class(&mut pool, &given)
            } else {
                given
                    .get(&pool.template.node_class)
                    .cloned()
                    .unwrap_or_else(|| self.default_class(&pool, &classes))
            };
            if let Some(kubelet) = kubelet {
                self.add_class(&mut classes, &class);
                let own = Arc::make_mut(&mut class);
                own.name = format!("{}.{}", own.name, pool.name);
                own.spec.kubelet = kubelet;
            }
            pool.template.node_class.clone_from(&class.name);
            self.add_class(&mut classes, &class);
            self.objects.push(Object::NodePool(Arc::new(pool)));
        }
        if has_auto_mode {
            self.translate_auto_mode_labels();
        }
    }

    fn add_class(&mut self, classes: &mut HashMap<String, Arc<NodeClass>>, class: &Arc<NodeClass>) {
        if classes
            .insert(class.name.clone(), Arc::clone(class))
            .is_none()
        {
            self.objects.push(Object::NodeClass(Arc::clone(class)));
        }
    }

    fn default_pool(&mut self, classes: &HashMap<String, Arc<NodeClass>>) -> PoolDraft {
        let only_class = if classes.len() == 1 {
            classes.keys().next()
        } else {
            None
        };
        let template = NodeTemplate {
            node_class: only_class.map_or("default", String::as_str).to_owned(),
            requirements: vec![
                Requirement::equals(keys::ARCH, "amd64"),
                Requirement::equals(keys::CAPACITY_TYPE, "on-demand"),
                Requirement::new(
                    &format!("{}category", keys::INSTANCE_PREFIX),
                    Operator::NotIn,
                    ["t"],
                ),
            ],
            ..NodeTemplate::default()
        };
        let note = "the input has no NodePool; using one named default: on-demand amd64, any type \
                    but the burstable ones";
        self.diagnostics.notes.push(note.to_owned());
        let record = NodePool {
            name: "default".to_owned(),
            template,
            ..NodePool::default()
        };
        PoolDraft {
            record,
            class_group: String::new(),
            kubelet: None,
        }
    }

    fn default_class(
        &mut self,
        pool: &NodePool,
        classes: &HashMap<String, Arc<NodeClass>>,
    ) -> Arc<NodeClass> {
        let name = &pool.template.node_class;
        let family = family_for(&pool.template);
        // A Linux pool and a Windows pool may name the same missing class.
        let own_name = if family.is_windows() {
            format!("{name}.{family}").to_lowercase()
        } else {
            name.clone()
        };
        if let Some(class) = classes.get(&own_name) {
            return Arc::clone(class);
        }
        let note = format!(
            "EC2NodeClass {name} is not in the input; assuming {family} with its default disk and \
             kubelet"
        );
        self.diagnostics.notes.push(note);
        Arc::new(convert::default_node_class(&own_name, family))
    }

    fn auto_mode_class(
        &mut self,
        pool: &mut NodePool,
        classes: &HashMap<String, Arc<NodeClass>>,
    ) -> Arc<NodeClass> {
        let template = &mut pool.template;
        template
            .requirements
            .iter_mut()
            .for_each(|requirement| translate(&mut requirement.key));
        template.requirements.extend([
            Requirement::new(
                &format!("{}cpu", keys::INSTANCE_PREFIX),
                Operator::Gt,
                ["1"],
            ),
            Requirement::new(
                &format!("{}size", keys::INSTANCE_PREFIX),
                Operator::NotIn,
                ["nano", "micro", "small"],
            ),
        ]);
        template
            .labels
            .insert(format!("{AUTO_MODE}/compute-type"), "auto".to_owned());
        template.labels.insert(
            format!("{AUTO_MODE}/nodeclass"),
            template.node_class.clone(),
        );
        let known = classes.get(&convert::auto_mode_name(&template.node_class));
        let missing = match known {
            Some(_) => String::new(),
            None => {
                format!(
                    "; its NodeClass {} is not in the input, so 80Gi of storage is assumed",
                    template.node_class
                )
            }
        };
        self.diagnostics.notes.push(format!(
            "NodePool {} is of EKS Auto Mode: planned as Bottlerocket with 110 pods a node, \
             without Auto Mode's fee{missing}",
            pool.name
        ));
        known
            .cloned()
            .unwrap_or_else(|| Arc::new(convert::auto_mode(&template.node_class, None)))
    }

    /// Rewrites Auto Mode's instance labels, which are Karpenter's under a domain of its own.
    fn translate_auto_mode_labels(&mut self) {
        let mut translated: HashMap<Arc<PodSpec>, Arc<PodSpec>> = HashMap::new();
        let mut swap = |spec: &Arc<PodSpec>| {
            Arc::clone(
                translated
                    .entry(Arc::clone(spec))
                    .or_insert_with(|| Arc::new(translate_spec(spec))),
            )
        };
        for object in &mut self.objects {
            match object {
                Object::Pod(pod) => Arc::make_mut(pod).spec = swap(&pod.spec),
                Object::Workload(workload) => {
                    Arc::make_mut(workload).template = swap(&workload.template)
                }
                Object::DaemonSet(set) => set.spec = swap(&set.spec),
                Object::PodTemplate { spec, .. } => *spec = swap(spec),
                Object::Node(node) => translate_labels(&mut Arc::make_mut(node).labels),
                Object::NodeClaim(claim) => translate_labels(&mut Arc::make_mut(claim).labels),
                _ => {}
            }
        }
    }
}

/// Chooses an AMI family for a pool without a class. That is AL2023, unless the pool allows only
/// Windows, and then a release that it allows.
fn family_for(template: &NodeTemplate) -> ImageFamily {
    let allows = |key: &str, value: Option<&str>| {
        template
            .labels
            .get(key)
            .is_none_or(|label| Some(label.as_str()) == value)
            && template
                .requirements
                .iter()
                .filter(|rule| rule.key == key)
                .all(|rule| rule.accepts(value))
    };
    if allows(keys::OS, Some("linux")) || !allows(keys::OS, Some("windows")) {
        return ImageFamily::Al2023;
    }
    let releases = [
        ImageFamily::Windows2022,
        ImageFamily::Windows2025,
        ImageFamily::Windows2019,
    ];
    releases
        .into_iter()
        .find(|it| allows(keys::WINDOWS_BUILD, it.windows_build()))
        .unwrap_or(ImageFamily::Windows2022)
}

fn translate(key: &mut String) {
    if let Some(name) = key.strip_prefix(AUTO_MODE_INSTANCE_PREFIX) {
        *key = format!("{}{name}", keys::INSTANCE_PREFIX);
    }
}

fn translate_labels(labels: &mut Labels) {
    let translated = std::mem::take(labels).into_iter().map(|(mut key, value)| {
        translate(&mut key);
        (key, value)
    });
    *labels = translated.collect();
}

fn translate_spec(spec: &PodSpec) -> PodSpec {
    let mut spec = spec.clone();
    let preferred = spec
        .preferred_node_terms
        .iter_mut()
        .map(|weighted| &mut weighted.term);
    let selectors = spec
        .node_terms
        .iter_mut()
        .chain(preferred)
        .chain([&mut spec.node_selector]);
    selectors
        .flat_map(|selector| &mut selector.0)
        .for_each(|rule| translate(&mut rule.key));
    spec.spread
        .iter_mut()
        .for_each(|spread| translate(&mut spread.topology_key));
    spec
}
