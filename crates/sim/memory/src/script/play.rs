//! Carries out a timeline.

use std::rc::Rc;

use joiner_model::interruption::NoticeKind;
use joiner_model::{CapacityType, DoNotDisrupt, UnavailableOffering};

use super::timeline::{Interrupt, Job, Rollout, Scale, Shortage, TimelineAction, TimelineEvent};
use super::{ScriptError, Timeline, at, plain_pod, workload};
use crate::Sim;

impl Timeline {
    /// Puts the events on the simulator's clock, after checking that every workload, instance type
    /// and zone that they name exists.
    pub fn schedule(self, sim: &mut Sim) -> Result<(), ScriptError> {
        for event in &self.events {
            check(sim, &event.action).map_err(|message| at(event.line, message))?;
        }
        for event in self.events {
            sim.after(event.at, move |sim| play(sim, Rc::new(event), 1));
        }
        Ok(())
    }
}

fn check(sim: &Sim, action: &TimelineAction) -> Result<(), String> {
    let types = &sim.cloud.catalog.types;
    let (instance_type, zone) = match action {
        TimelineAction::Scale(Scale { workload, .. })
        | TimelineAction::Rollout(Rollout { workload, .. }) => {
            return match sim.find_workloads(workload).len() {
                0 => Err(format!("workload: the input has no workload {workload:?}")),
                1 => Ok(()),
                _ => Err(format!(
                    "workload: several are named {workload:?}; write namespace/name"
                )),
            };
        }
        TimelineAction::Shortage(Shortage {
            instance_type,
            zone,
            ..
        }) => (instance_type.as_ref(), zone.as_ref()),
        TimelineAction::Interrupt(Interrupt { zone, .. }) => (None, zone.as_ref()),
        _ => (None, None),
    };
    if let Some(name) = instance_type.filter(|name| !types.iter().any(|kind| kind.name == **name)) {
        return Err(format!("instanceType: the catalogue has no type {name:?}"));
    }
    match zone.filter(|zone| !types.iter().any(|kind| kind.zones.contains(zone))) {
        Some(zone) => Err(format!("zone: the catalogue has no zone {zone:?}")),
        None => Ok(()),
    }
}

fn play(sim: &mut Sim, event: Rc<TimelineEvent>, round: u64) {
    match &event.action {
        TimelineAction::Scale(scale) => sim.scale(&scale.workload, scale.replicas.0),
        TimelineAction::Rollout(Rollout {
            workload,
            cpu,
            memory,
        }) => sim.roll_out(workload, |spec| {
            spec.requests.cpu = cpu.map_or(spec.requests.cpu, |cpu| cpu.0);
            spec.requests.memory = memory.map_or(spec.requests.memory, |memory| memory.0);
        }),
        TimelineAction::Job(job) => {
            start_job(sim, job, format!("{}-{}-{round}", job.name, event.line))
        }
        TimelineAction::Interrupt(interrupt) => interrupt_spot(sim, interrupt),
        TimelineAction::Shortage(shortage) => start_shortage(sim, shortage),
        TimelineAction::BootFailures(failures) => {
            // The chance is added and later subtracted, so that events may overlap.
            let chance = f64::from(failures.percent) / 100.0;
            sim.cloud.faults.boot_failures += chance;
            sim.after(failures.length.0, move |sim| {
                sim.cloud.faults.boot_failures -= chance
            });
        }
        TimelineAction::ReleaseImage => sim.cloud.release_image(),
        TimelineAction::StopController(stop) => sim.crash_for(stop.length.0),
    }
    if let Some(every) = event.every {
        sim.after(every, move |sim| play(sim, event, round + 1));
    }
}

fn start_job(sim: &mut Sim, job: &Job, name: String) {
    let mut spec = plain_pod(job.cpu.0, job.memory.0, job.gpus.into());
    spec.do_not_disrupt = if job.do_not_disrupt {
        DoNotDisrupt::Always
    } else {
        DoNotDisrupt::None
    };
    sim.run_job(workload("Job", name, job.pods.0, spec.into()), job.length.0);
}

fn interrupt_spot(sim: &mut Sim, Interrupt { nodes, zone }: &Interrupt) {
    let spot = sim
        .cloud
        .running()
        .map(|machine| &machine.instance)
        .filter(|instance| {
            instance.capacity_type == CapacityType::Spot
                && zone.as_ref().is_none_or(|zone| *zone == instance.zone)
        });
    let mut ids: Vec<_> = spot.map(|instance| instance.id.clone()).collect();
    sim.rng.shuffle(&mut ids);
    ids.truncate(nodes.0.of(ids.len() as u32) as usize);
    ids.iter()
        .for_each(|id| sim.announce_instance(id, NoticeKind::Spot { hibernate: false }));
}

fn start_shortage(sim: &mut Sim, shortage: &Shortage) {
    let Shortage {
        instance_type,
        zone,
        capacity_type,
        length,
    } = shortage.clone();
    let unavailable = UnavailableOffering {
        instance_type,
        zone,
        capacity_type,
        ..UnavailableOffering::default()
    };
    sim.cloud.shortages.push(unavailable.clone());
    sim.after(length.0, move |sim| {
        if let Some(index) = sim
            .cloud
            .shortages
            .iter()
            .position(|other| *other == unavailable)
        {
            sim.cloud.shortages.remove(index);
        }
    });
}
