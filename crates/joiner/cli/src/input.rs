//! Loads the objects that a command works on. They come from files, or from the cluster if no file
//! is named.

mod catalog;
mod cluster;
mod files;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use joiner_engine::Index;
use joiner_k8s_client::Collection;
use joiner_k8s_manifests::{Contents, InputProblem, Manifests, Options};
use joiner_model::{Catalog, Object, Settings};
use serde_json::Value;

pub use catalog::CatalogArgs;
pub use cluster::ClusterArgs;
pub use files::read_into as read_files;

use crate::exit::ExitStatus;
use crate::output;
use crate::settings::SettingsArgs;

/// At most this many messages of each kind are printed to stderr. JSON and YAML output has them
/// all.
const MAX_SHOWN: usize = 50;

/// The flags that say where the objects, the catalogue and the settings come from.
#[derive(Debug, clap::Args)]
pub struct InputArgs {
    /// A file, a folder, or - for standard input; may be repeated. Without it, the current cluster
    /// is read
    #[arg(
        short = 'f',
        long = "filename",
        value_name = "PATH",
        conflicts_with_all = ["kubeconfig", "context"]
    )]
    pub files: Vec<PathBuf>,
    /// The namespace of objects that name none
    #[arg(short, long, default_value = "default")]
    pub namespace: String,
    /// Scale each workload to the maximum of its HorizontalPodAutoscaler
    #[arg(long)]
    pub at_max: bool,
    #[command(flatten)]
    pub catalog: CatalogArgs,
    #[command(flatten)]
    pub cluster: ClusterArgs,
    #[command(flatten)]
    pub settings: SettingsArgs,
}

/// The loaded input of a command. Its notes, warnings and errors have been printed already.
pub struct Input {
    /// These include the pods that workloads still lack, and any NodePool or EC2NodeClass that was
    /// assumed.
    pub objects: Vec<Object>,
    pub settings: Settings,
    pub catalog: Catalog,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
    /// If the input has NodePools and none can be used, this says why.
    pub no_pool: Option<String>,
    /// This is [`ExitStatus::BadInput`] if an object was left out. The command's own status is
    /// never better than this one.
    pub status: ExitStatus,
}

/// Names the NodePools that may be planned on an architecture for which they have no image.
fn architecture_notes(objects: &[Object]) -> Vec<String> {
    let mut classes = BTreeMap::new();
    let mut pools = BTreeMap::new();
    for object in objects {
        match object {
            Object::NodeClass(class) => drop(classes.insert(&class.name, class)),
            Object::NodePool(pool) => drop(pools.insert(&pool.name, pool)),
            _ => {}
        }
    }
    let notes = pools.values().filter_map(|pool| {
        joiner_catalog::architecture_note(pool, classes.get(&pool.template.node_class)?)
    });
    notes.collect()
}

impl InputArgs {
    pub fn load(&self) -> Result<Input> {
        self.load_with_raw(|_| false, &[]).map(|(input, _)| input)
    }

    /// Loads the input, and also returns the raw JSON of the objects that `keep` picks. When a
    /// cluster is read, the collections in `more` are listed too.
    pub fn load_with_raw(
        &self,
        keep: fn(&Value) -> bool,
        more: &[Collection],
    ) -> Result<(Input, Vec<Value>)> {
        let mut manifests = self.read(keep, more)?;
        let kept = manifests.take_kept();
        let Contents {
            objects,
            mut settings,
            zones,
            mut notes,
            warnings,
            errors,
            recognised,
            no_pool,
        } = manifests.finish();
        let texts = |problems: Vec<InputProblem>| {
            problems
                .iter()
                .map(InputProblem::to_string)
                .collect::<Vec<_>>()
        };
        let mut warnings = texts(warnings);
        let errors = texts(errors);
        if recognised == 0 {
            show("warning", &warnings);
            show("error", &errors);
            bail!("the input holds no Kubernetes object that could be read");
        }
        let catalog = self.catalog.load_for(&zones)?;
        warnings.extend(catalog::foreign_zones(&catalog, &zones));
        notes.extend(enable_needed_gates(&mut settings, &objects));
        let classes = objects.iter().filter_map(|object| match object {
            Object::NodeClass(class) => Some(&**class),
            _ => None,
        });
        notes.extend(
            joiner_catalog::caveats(&catalog, classes)
                .iter()
                .map(ToString::to_string),
        );
        notes.extend(architecture_notes(&objects));
        show("note", &notes);
        show("warning", &warnings);
        show("error", &errors);
        let status = if errors.is_empty() {
            ExitStatus::Success
        } else {
            ExitStatus::BadInput
        };
        Ok((
            Input {
                objects,
                settings,
                catalog,
                notes,
                warnings,
                errors,
                no_pool,
                status,
            },
            kept,
        ))
    }

    fn read(&self, keep: fn(&Value) -> bool, more: &[Collection]) -> Result<Manifests> {
        let mut manifests = Manifests::new(Options {
            namespace: self.namespace.clone(),
            at_max: self.at_max,
            complete: self.files.is_empty(),
            flags: self.settings.settings(),
        })
        .keeping(keep);
        if self.files.is_empty() {
            self.cluster
                .for_each(more, |object| manifests.add(object))?;
        } else {
            files::read_into(&self.files, &mut manifests)?;
        }
        Ok(manifests)
    }
}

impl Input {
    /// Moves the objects into an index.
    pub fn index(&mut self) -> Index {
        Index::of(
            Arc::new(self.catalog.clone()),
            Arc::new(self.settings.clone()),
            std::mem::take(&mut self.objects),
        )
    }
}

/// Prints messages to stderr under one label, and counts those that are over the limit.
pub fn show(label: &str, messages: &[String]) {
    messages
        .iter()
        .take(MAX_SHOWN)
        .for_each(|message| output::print_labeled(label, message));
    if messages.len() > MAX_SHOWN {
        output::print_labeled(
            label,
            format_args!("and {} more", messages.len() - MAX_SHOWN),
        );
    }
}

/// Turns on the feature gates that the objects need, because someone who previews a NodeOverlay
/// wants to see its effect. Returns notes which say that the controller needs those gates too.
pub fn enable_needed_gates(settings: &mut Settings, objects: &[Object]) -> Vec<String> {
    let mut notes = Vec::new();
    for object in objects {
        let gates = &mut settings.gates;
        let (gate, name, what) = match object {
            Object::NodeOverlay(_) => (&mut gates.node_overlay, "NodeOverlay", "NodeOverlays"),
            Object::CapacityBuffer(_) => (
                &mut gates.capacity_buffer,
                "CapacityBuffer",
                "CapacityBuffers",
            ),
            Object::NodePool(pool) if pool.replicas.is_some() => (
                &mut gates.static_capacity,
                "StaticCapacity",
                "pools with replicas",
            ),
            _ => continue,
        };
        if !std::mem::replace(gate, true) {
            notes.push(format!(
                "{what} count here, but the controller needs --feature-gates {name}=true for them"
            ));
        }
    }
    notes
}
