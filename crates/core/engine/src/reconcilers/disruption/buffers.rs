//! CapacityBuffers, which keep spare room by means of placeholder pods that exist only in plans.

use std::sync::Arc;

use joiner_model::{
    BufferStatus, CapacityBuffer, ConditionType, DoNotDisrupt, Kind, Object, ObjectKey, Owner,
    Patch, Pod, PodSpec,
};

use crate::buffer_pods::BUFFER_PREFIX;
use crate::cache::Index;
use crate::conditions::condition;
use crate::context::Context;
use crate::outbox::Priority;

/// One CapacityBuffer stands for at most this many pods.
const MAX_PODS: u32 = 10_000;

fn buffers(index: &Index) -> impl Iterator<Item = &Arc<CapacityBuffer>> {
    index
        .objects(Kind::CapacityBuffer)
        .filter_map(|object| match object {
            Object::CapacityBuffer(buffer) if index.settings().gates.capacity_buffer => {
                Some(buffer)
            }
            _ => None,
        })
}

/// Returns the spec of a CapacityBuffer's pods and their number, or the message for its condition.
fn resolve(index: &Index, buffer: &CapacityBuffer) -> Result<(Arc<PodSpec>, u32), String> {
    let Owner { kind, name } = &buffer.source;
    let (spec, scale) = match index.get(&ObjectKey::new(
        Kind::of_workload(kind).unwrap_or(Kind::PodTemplate),
        &buffer.namespace,
        name,
    )) {
        Some(Object::Workload(workload)) => (workload.template.clone(), Some(workload.replicas)),
        Some(Object::PodTemplate { spec, .. }) if kind == Kind::PodTemplate.as_str() => {
            (spec, None)
        }
        _ => {
            return Err(format!(
                "{kind} {name} does not exist, or is of a kind that Joiner does not read"
            ));
        }
    };
    let share = buffer
        .percentage
        .zip(scale)
        .map(|(percent, scale)| joiner_model::IntOrPercent::Percent(percent).of(scale));
    let within = |(resource, limit): (&String, &i64)| {
        u32::try_from(limit.checked_div(spec.requests.get(resource))?).ok()
    };
    let count = [
        buffer.replicas.max(share),
        buffer.limits.iter().filter_map(within).min(),
    ]
    .into_iter()
    .flatten()
    .min();
    match count.ok_or("it has no replicas, percentage or limits that apply")? {
        count if count > MAX_PODS => Err(format!(
            "it asks for {count} pods, and the limit is {MAX_PODS}"
        )),
        count => Ok((spec, count)),
    }
}

/// Returns the placeholder pods of every CapacityBuffer.
pub fn buffer_pods(index: &Index) -> Vec<Arc<Pod>> {
    let pods = |buffer: &Arc<CapacityBuffer>| {
        let (spec, count) = resolve(index, buffer).unwrap_or_default();
        let name = format!("{BUFFER_PREFIX}{}", buffer.name);
        let pod = Pod {
            namespace: buffer.namespace.clone(),
            spec: Arc::new(PodSpec {
                do_not_disrupt: DoNotDisrupt::None,
                ..PodSpec::clone(&spec)
            }),
            owner: Some(Arc::new(Owner {
                kind: Kind::CapacityBuffer.as_str().to_owned(),
                name: name.clone(),
            })),
            ..Pod::default()
        };
        (0..count).map(move |number| {
            Arc::new(Pod {
                name: format!("{name}-{number}"),
                ..pod.clone()
            })
        })
    };
    buffers(index).flat_map(pods).collect()
}

/// Publishes the placeholder pods, and writes the status of each CapacityBuffer.
pub(super) fn reconcile(cx: &mut Context) {
    let pods = buffer_pods(&cx.cache);
    if *cx.signals.buffer_pods.get() != pods {
        cx.signals.buffer_pods.publish(pods);
        cx.cache.supply_changed();
    }
    for buffer in buffers(&cx.cache).cloned().collect::<Vec<_>>() {
        let resolved = resolve(&cx.cache, &buffer);
        let mut status = BufferStatus {
            replicas: resolved.as_ref().ok().map(|(_, count)| *count),
            ..buffer.status.clone()
        };
        let why = resolved
            .as_ref()
            .err()
            .map_or(("", ""), |problem| ("ResolutionFailed", problem));
        status.conditions.set(condition(
            cx.now,
            buffer.generation,
            ConditionType::ReadyForProvisioning,
            Some(resolved.is_ok()),
            why,
        ));
        let provisioning = status.replicas.is_some_and(|count| count > 0);
        let why = if provisioning || resolved.is_err() {
            why
        } else {
            ("BufferEmpty", "")
        };
        status.conditions.set(condition(
            cx.now,
            buffer.generation,
            ConditionType::Provisioning,
            Some(provisioning),
            why,
        ));
        let key = ObjectKey::new(Kind::CapacityBuffer, &buffer.namespace, &buffer.name);
        cx.cache
            .patch(key, Patch::BufferStatus(status), Priority::Normal);
    }
}
