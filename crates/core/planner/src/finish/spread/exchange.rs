//! Finds the pods that two nodes can exchange so that one of them takes a replica from the other.
//!
//! Packed nodes are full, so the replica overloads its new node. The search sends back some pods of
//! one kind, which may overload the first node in turn, and so on to a small depth.

use super::layout::{Layout, Unit, push};
use super::replicas::Crowding;
use super::spend;
use crate::place::{Bin, ShapeCounts};
use crate::resources::ResourceVector;

/// The effort of working out the two nodes anew, beside one unit for each of their stacks.
const EFFORT_OF_CHECK: u64 = 16;

/// Some units of one stack that go to the other node.
#[derive(Clone, Copy)]
struct Transfer {
    /// This is 0 for the replica's present node and 1 for its new one.
    side: usize,
    stack: usize,
    count: usize,
}

/// The search for an exchange between two bins.
pub struct Exchange<'e, 'l, 'p, 'a> {
    layout: &'e mut Layout<'l, 'p, 'a>,
    bins: [usize; 2],
    /// The workload whose replica is to move.
    workload: usize,
    crowding: Crowding,
    effort: &'e mut u64,
    /// What each bin has free after the transfers so far. It is negative where the bin is overloaded.
    free: [ResourceVector; 2],
    transfers: Vec<Transfer>,
}

impl<'e, 'l, 'p, 'a> Exchange<'e, 'l, 'p, 'a> {
    pub fn new(
        layout: &'e mut Layout<'l, 'p, 'a>,
        bins: [usize; 2],
        workload: usize,
        crowding: Crowding,
        effort: &'e mut u64,
    ) -> Self {
        Self {
            free: bins.map(|bin| layout.draft.bin(bin).free.clone()),
            layout,
            bins,
            workload,
            crowding,
            effort,
            transfers: Vec::new(),
        }
    }

    /// Moves the replica, which is in this stack, with up to `depth` further transfers. Returns
    /// whether it did.
    pub fn starting_with(mut self, stack: usize, depth: u32) -> bool {
        let (side, count) = (0, 1);
        self.try_transfer(Transfer { side, stack, count }, depth)
    }

    fn kind(&self, side: usize, stack: usize) -> usize {
        self.layout.stacks[self.bins[side]][stack].kind
    }

    fn try_transfer(&mut self, transfer: Transfer, depth: u32) -> bool {
        self.account(transfer, 1);
        self.transfers.push(transfer);
        let overloaded = (0..2).rfind(|side| self.free[*side].iter().any(|free| *free < 0));
        let done = match overloaded {
            None => self.carry_out(),
            Some(side) => depth > 0 && self.relieve(side, depth - 1),
        };
        if !done {
            self.transfers.pop();
            self.account(transfer, -1);
        }
        done
    }

    fn account(&mut self, Transfer { side, stack, count }: Transfer, sign: i64) {
        let request = &self.layout.kinds[self.kind(side, stack)].request;
        for (at, amount) in request.iter().enumerate() {
            self.free[side][at] += sign * amount * count as i64;
            self.free[1 - side][at] -= sign * amount * count as i64;
        }
    }

    /// Tries each stack of an overloaded bin: as many of its units as end the overload, and then a
    /// single one.
    fn relieve(&mut self, side: usize, depth: u32) -> bool {
        let (from, to) = (self.bins[side], self.bins[1 - side]);
        for stack in 0..self.layout.stacks[from].len() {
            if !spend(self.effort, 1) {
                return false;
            }
            let taken = (self.transfers.iter())
                .filter(|transfer| (transfer.side, transfer.stack) == (side, stack))
                .map(|transfer| transfer.count);
            let left = self.layout.stacks[from][stack].units.len() - taken.sum::<usize>();
            let enough = self.enough(side, stack, depth == 0);
            let single = (depth > 0 && enough != Some(1)).then_some(1);
            for count in enough.into_iter().chain(single) {
                if count <= left
                    && self.layout.may_move(from, stack, to)
                    && self.try_transfer(Transfer { side, stack, count }, depth)
                {
                    return true;
                }
            }
        }
        false
    }

    /// Returns how many units of a stack must leave to end their bin's overload. With `must_fit`,
    /// the other bin must have room for them.
    fn enough(&self, side: usize, stack: usize, must_fit: bool) -> Option<usize> {
        let request = &self.layout.kinds[self.kind(side, stack)].request;
        let mut count = 1;
        for (amount, free) in request.iter().zip(&self.free[side]) {
            if free + amount < 0 {
                count = count.max((amount - 1 - free).checked_div(*amount)?);
            }
        }
        let mut room = request.iter().zip(&self.free[1 - side]);
        (!must_fit || room.all(|(amount, free)| amount.saturating_mul(count) <= *free))
            .then_some(count as usize)
    }

    /// Makes the transfers if that crowds no other workload and keeps every rule. Returns whether
    /// it did.
    fn carry_out(&mut self) -> bool {
        let mut taken = Vec::new();
        let bins = self.take_units(&mut taken).and_then(|()| self.new_bins());
        let done = bins.is_some();
        for (number, bin) in self.bins.into_iter().zip(bins.into_iter().flatten()) {
            *self.layout.draft.bin_mut(number) = bin;
        }
        let layout = &mut *self.layout;
        for (side, kind, unit) in taken {
            let (from, to) = (self.bins[side], self.bins[1 - side]);
            if !done {
                (layout.replicas).shift(&layout.pods[unit.pods.clone()], to, from);
            } else if let Some(bundle) = unit.bundle {
                (layout.draft.bin_mut(from).bundles).retain(|other| *other != bundle);
                layout.draft.bin_mut(to).bundles.push(bundle);
            }
            push(&mut layout.stacks[if done { to } else { from }], kind, unit);
        }
        if done {
            for bin in self.bins {
                layout.stacks[bin].retain(|stack| !stack.units.is_empty());
                layout.changed.grow_and_insert(bin);
            }
        }
        done
    }

    /// Chooses the units of each transfer, takes them off their stacks and counts them in the other
    /// bin. `taken` gets the side and the kind of each, even if there are too few.
    fn take_units(&mut self, taken: &mut Vec<(usize, usize, Unit)>) -> Option<()> {
        let layout = &mut *self.layout;
        for &Transfer { side, stack, count } in &self.transfers {
            let (from, to) = (self.bins[side], self.bins[1 - side]);
            for _ in 0..count {
                let may_go = |unit: &Unit| {
                    // The first unit must hold a replica, and no replica may come back.
                    let has_replica = layout.has(unit, self.workload);
                    let pods = &layout.pods[unit.pods.clone()];
                    let parted = has_replica.then_some(self.workload);
                    (if has_replica {
                        side == 0
                    } else {
                        !taken.is_empty()
                    }) && (layout.replicas).allows(pods, [from, to], self.crowding, parted)
                };
                let units = &layout.stacks[from][stack].units;
                let position = units.iter().position(may_go);
                spend(self.effort, 1 + position.unwrap_or(units.len()) as u64 / 2);
                let stack = &mut layout.stacks[from][stack];
                let unit = stack.units.swap_remove(position?);
                (layout.replicas).shift(&layout.pods[unit.pods.clone()], from, to);
                taken.push((side, stack.kind, unit));
            }
        }
        Some(())
    }

    /// Returns the two bins after the transfers, unless they break a rule or cost more.
    fn new_bins(&mut self) -> Option<[Bin; 2]> {
        let draft = &*self.layout.draft;
        let before = self.bins.map(|bin| draft.bin(bin));
        let shapes = before.iter().map(|bin| bin.contents.len() as u64);
        spend(self.effort, EFFORT_OF_CHECK + shapes.sum::<u64>());
        let mut leaving = [ShapeCounts::new(), ShapeCounts::new()];
        for &Transfer { side, stack, count } in &self.transfers {
            let contents = &self.layout.kinds[self.kind(side, stack)].bundle.contents;
            leaving[side]
                .extend((contents.iter()).map(|(shape, pods)| (*shape, pods * count as u32)));
        }
        let after = |side: usize| {
            draft.with(
                draft.without(before[side], &leaving[side]),
                &leaving[1 - side],
            )
        };
        let after = [after(0)?, after(1)?];
        // A burstable type charges for the CPU that its pods request.
        let cost = |bins: [&Bin; 2]| {
            let new =
                (bins.into_iter()).filter(|bin| bin.target < draft.problem.targets.offers.len());
            new.map(|bin| draft.cost(bin)).sum::<f64>()
        };
        (cost(after.each_ref()) <= cost(before) + 1e-9).then_some(after)
    }
}
