//! Random writes, rotations, truncations, deletions, kills, outages and faults of single streams,
//! groups and actions, against a model of what must arrive. [`scopes`] holds when it must.
//!
//! A line may be missing only if it was truncated away, or deleted while no agent could have saved
//! it. It may arrive twice only if a kill came between its storing and its acknowledgement.

mod faults;
mod scopes;
mod simulation;
mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use joiner_agent_base::delivery::batch::Destination;
use joiner_agent_base::delivery::collector::{Delivery, Failure};

use self::faults::{Scope, Streams, THROTTLED_CREATION};
use crate::node::{Container, Node, append, cri};
use crate::rig::{Rig, events, limits, log_of};

/// After this many ticks, a deleted file has been sent or spooled.
const RESCUE_TICKS: usize = 30;

struct Log {
    container: Container,
    /// The lines in each file, oldest file first.
    generations: Vec<Vec<String>>,
}

struct World {
    random: fastrand::Rng,
    node: Node,
    logs: Vec<Log>,
    agent: Option<Rig>,
    outage: bool,
    /// A fault that is narrower than an outage.
    fault: Option<(Scope, Failure)>,
    streams: Streams,
    /// Where the last call went. A fault of a stream or a group is drawn from it.
    last_called: Option<Arc<Destination>>,
    serial: usize,
    /// Lines of deleted files that only the running agent holds, and for how many ticks it has.
    orphans: Vec<(Vec<String>, usize)>,
    arrivals: BTreeMap<String, usize>,
    may_miss: BTreeSet<String>,
    repeats_allowed: BTreeMap<String, usize>,
}

impl World {
    fn new_log(&mut self) -> Log {
        self.serial += 1;
        // The logs of kube-proxy go to a group of their own.
        let pod = if self.random.bool() {
            "web"
        } else {
            "kube-proxy"
        };
        Log {
            container: self
                .node
                .container("shop", &format!("{pod}-{}", self.serial)),
            generations: vec![Vec::new()],
        }
    }

    fn new_line(&mut self, log: usize) -> String {
        self.serial += 1;
        let padding = if self.random.u16(..400) == 0 {
            150_000
        } else {
            self.random.usize(..60)
        };
        let line = format!("line {} {}.", self.serial, "x".repeat(padding));
        self.arrivals.insert(line.clone(), 0);
        self.logs[log]
            .generations
            .last_mut()
            .unwrap()
            .push(line.clone());
        line
    }

    fn write(&mut self, log: usize, path: &Path) {
        let mut text = String::new();
        for _ in 0..self.random.usize(1..20) {
            let line = self.new_line(log);
            let (first, rest) = line.split_at(if self.random.bool() { 0 } else { 3 });
            text += &(if first.is_empty() {
                cri("F", rest)
            } else {
                cri("P", first) + &cri("F", rest)
            });
        }
        let (first, rest) = text.split_at(self.random.usize(..text.len()));
        append(path, first);
        self.maybe_tick();
        append(path, rest);
    }

    fn rotate(&mut self, log: usize) {
        self.before_deleting(log, self.logs[log].generations.len().saturating_sub(4));
        let renamed = self.logs[log].container.rename();
        self.maybe_tick();
        if self.random.bool() {
            self.write(log, &renamed);
        }
        let live = self.live(log);
        if self.random.u8(..8) == 0 {
            let line = self.new_line(log);
            append(&renamed, cri("P", &line[..4]));
            self.maybe_tick();
            append(&live, cri("F", &line[4..]));
            // The model puts each line in one file only, so this line is delivered before either
            // file can be deleted.
            self.settle();
        }
        append(&live, "");
        self.logs[log].generations.push(Vec::new());
    }

    fn truncate(&mut self, log: usize, copy_first: bool) {
        let live = self.live(log);
        if copy_first {
            // An agent that first meets a file while it is being copied cannot tell the copy from
            // an older generation.
            self.agent
                .iter_mut()
                .for_each(|agent| (0..3).for_each(|_| agent.tick()));
            fs::write(
                self.logs[log].container.next_name(),
                fs::read(&live).unwrap(),
            )
            .unwrap();
            self.maybe_tick();
        } else {
            self.may_miss
                .extend(self.logs[log].generations.pop().unwrap());
        }
        fs::File::options()
            .write(true)
            .open(&live)
            .unwrap()
            .set_len(0)
            .unwrap();
        self.logs[log].generations.push(Vec::new());
    }

    fn delete(&mut self, log: usize) {
        self.before_deleting(log, self.logs[log].generations.len());
        self.logs[log].container.delete();
        self.logs[log] = self.new_log();
    }

    /// The kubelet takes seconds to delete a file, in which a running agent has opened it.
    fn before_deleting(&mut self, log: usize, generations: usize) {
        let lines: Vec<_> = self.logs[log]
            .generations
            .drain(..generations)
            .flatten()
            .collect();
        match &mut self.agent {
            Some(_) if lines.is_empty() => {}
            Some(agent) => {
                (0..3).for_each(|_| agent.tick());
                self.orphans.push((lines, 0));
            }
            None => self.may_miss.extend(lines),
        }
    }

    fn live(&self, log: usize) -> PathBuf {
        self.logs[log].container.log.clone()
    }

    fn kill_or_start(&mut self) {
        let Some(agent) = self.agent.take() else {
            return self.agent = Some(Rig::start(&self.node, limits()));
        };
        self.may_miss
            .extend(self.orphans.drain(..).flat_map(|(lines, _)| lines));
        for delivery in &agent.in_flight {
            if self.random.bool() {
                self.store(delivery)
                    .into_iter()
                    .for_each(|line| *self.repeats_allowed.entry(line).or_default() += 1);
            }
        }
    }

    fn store(&mut self, delivery: &Delivery) -> Vec<String> {
        let lines: Vec<_> = events(delivery)
            .iter()
            .map(|(_, message)| log_of(message))
            .collect();
        for line in &lines {
            *self
                .arrivals
                .get_mut(line)
                .unwrap_or_else(|| panic!("{line:.80} was never written")) += 1;
        }
        lines
    }

    fn maybe_tick(&mut self) {
        if self.random.bool() {
            self.tick();
        }
    }

    fn tick(&mut self) {
        let Some(mut agent) = self.agent.take() else {
            return;
        };
        for delivery in std::mem::take(&mut agent.in_flight) {
            let destination = delivery.batches[0].destination.clone();
            let fault = self.fault.as_ref();
            let fault = fault.filter(|(scope, _)| self.streams.is_in(scope, &destination));
            if self.random.u8(..4) == 0 {
                agent.in_flight.push(delivery);
            } else if self.outage {
                agent.answer(delivery, Err(Failure::Unavailable));
            } else if let Some((_, failure)) = fault {
                agent.answer(delivery, Err(*failure));
            } else {
                self.streams.create(&destination);
                self.store(&delivery);
                agent.answer(delivery, Ok(()));
            }
            self.last_called = Some(destination);
        }
        agent.tick();
        self.orphans.iter_mut().for_each(|(_, ticks)| *ticks += 1);
        // Wine shows no sign that an open file has been deleted, so there nothing is rescued.
        self.orphans
            .retain(|(_, ticks)| cfg!(windows) || *ticks < RESCUE_TICKS);
        self.agent = Some(agent);
    }

    fn settle(&mut self) {
        let outage = std::mem::take(&mut self.outage);
        let fault = self.fault.take();
        if self.agent.is_none() {
            self.kill_or_start();
        }
        let missing = |world: &Self| {
            world
                .arrivals
                .iter()
                .any(|(line, times)| *times == 0 && !world.may_miss.contains(line))
        };
        for _ in 0..600 {
            if !missing(self) {
                break;
            }
            self.tick();
        }
        self.outage = outage;
        self.fault = fault;
    }

    fn draw_fault(&mut self) -> Option<(Scope, Failure)> {
        let called = self.last_called.as_ref()?;
        let failure = [Failure::Unavailable, Failure::Refused][self.random.usize(..2)];
        match self.random.u8(..4) {
            0 => Some((Scope::Creation, THROTTLED_CREATION)),
            1 => Some((Scope::Group(called.log_group_name.clone()), failure)),
            2 => Some((Scope::Stream(called.log_stream_name.clone()), failure)),
            _ => None,
        }
    }

    fn act(&mut self) {
        let log = self.random.usize(..self.logs.len());
        match self.random.u8(..100) {
            0..35 => self.write(log, &self.live(log)),
            35..55 => self.rotate(log),
            55..58 => self.truncate(log, false),
            58..62 => self.truncate(log, true),
            62..65 => self.delete(log),
            65..73 => self.kill_or_start(),
            73..79 => self.outage ^= true,
            79..82 => (0..RESCUE_TICKS).for_each(|_| self.tick()),
            82..87 => self.fault = self.draw_fault(),
            _ => self.tick(),
        }
    }
}

fn play(seed: u64) {
    let mut world = World {
        random: fastrand::Rng::with_seed(seed),
        node: Node::new(),
        logs: Vec::new(),
        agent: None,
        outage: false,
        fault: None,
        streams: Streams::default(),
        last_called: None,
        serial: 0,
        orphans: Vec::new(),
        arrivals: BTreeMap::new(),
        may_miss: BTreeSet::new(),
        repeats_allowed: BTreeMap::new(),
    };
    // The jitter of the collector's pauses comes from this thread's generator, and would otherwise
    // make each run of a seed another story.
    fastrand::seed(seed);
    world.logs = (0..2).map(|_| world.new_log()).collect();
    (0..200).for_each(|_| world.act());
    world.outage = false;
    world.fault = None;
    world.settle();
    (0..RESCUE_TICKS).for_each(|_| world.tick());
    for (line, times) in &world.arrivals {
        let allowed = usize::from(!world.may_miss.contains(line))
            ..=1 + world.repeats_allowed.get(line).unwrap_or(&0);
        assert!(
            allowed.contains(times),
            "seed {seed}: {line:.20} arrived {times} times, not {allowed:?}"
        );
    }
    let arrived = world.arrivals.values().filter(|times| **times > 0).count();
    assert!(
        arrived * 3 > world.arrivals.len(),
        "seed {seed} excuses too much to prove anything"
    );
}

/// `SEEDS=1000` plays more.
#[test]
fn every_line_arrives_once_unless_the_model_excuses_it() {
    let seeds = std::env::var("SEEDS").map_or(12, |count| count.parse().unwrap());
    (0..seeds).for_each(play);
}
