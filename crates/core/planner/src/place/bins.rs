//! Takes pods out of a bin and puts several kinds of pods into one, for the steps that move pods
//! which already have a place.

use super::draft::{Bin, DraftPlan, ShapeCounts};
use crate::resources;

impl DraftPlan<'_, '_> {
    /// Returns the existing nodes and then the new ones. A bin's number is its position in this
    /// order.
    pub fn bins(&self) -> impl Iterator<Item = &Bin> {
        self.state_nodes.iter().chain(&self.nodes)
    }

    pub fn bin(&self, number: usize) -> &Bin {
        match number.checked_sub(self.state_nodes.len()) {
            Some(position) => &self.nodes[position],
            None => &self.state_nodes[number],
        }
    }

    pub fn bin_mut(&mut self, number: usize) -> &mut Bin {
        match number.checked_sub(self.state_nodes.len()) {
            Some(position) => &mut self.nodes[position],
            None => &mut self.state_nodes[number],
        }
    }

    /// Adds one pod to a bin. The caller must have checked the room.
    pub fn put_one(&mut self, number: usize, shape: usize) {
        let mut bins = self.state_nodes.iter_mut().chain(&mut self.nodes);
        if let Some(bin) = bins.nth(number) {
            Self::put(self.problem, &self.shapes, bin, shape, 1);
        }
    }

    /// Puts another node with the same pods, or with more, in the place of a new node. Returns the
    /// old one.
    pub fn replace_node(&mut self, position: usize, mut node: Bin) -> Bin {
        node.bundles = std::mem::take(&mut self.nodes[position].bundles);
        std::mem::replace(&mut self.nodes[position], node)
    }

    /// Gives up the new nodes that all pods have left.
    pub fn drop_empty_nodes(&mut self) {
        for bin in self.nodes.extract_if(.., |bin| bin.contents.is_empty()) {
            self.remaining_limits.refund(&bin.options.limit_usage);
        }
    }

    /// Returns the bin as it would be without some of its pods. A new node keeps its type.
    pub fn without(&self, bin: &Bin, leaving: &[(usize, u32)]) -> Bin {
        let problem = self.problem;
        let (free, hostname_counts) = match bin.target.checked_sub(problem.targets.offers.len()) {
            Some(position) => (
                &problem.state_node_rooms[position],
                problem.state_node_counts[position].clone(),
            ),
            None => (
                &problem.node_shapes.space(bin.target).room,
                Default::default(),
            ),
        };
        let mut rest = Bin {
            target: bin.target,
            free: free.clone(),
            hostname_counts,
            contents: ShapeCounts::with_capacity(bin.contents.len()),
            bundles: bin.bundles.clone(),
            options: bin.options.clone(),
            prepaid: bin.prepaid,
        };
        for &(shape, count) in &bin.contents {
            let leaving = leaving.iter().filter(|(other, _)| *other == shape);
            let staying = count - leaving.map(|(_, count)| count).sum::<u32>();
            if staying > 0 {
                resources::take(&mut rest.free, self.request(shape), staying);
                rest.hostname_counts
                    .add(self.hostname_rules(shape), staying);
                rest.contents.push((shape, staying));
            }
        }
        rest
    }

    /// Returns the bin with these pods added, if it takes them all without changing its type.
    pub fn with(&self, mut bin: Bin, arriving: &[(usize, u32)]) -> Option<Bin> {
        for &(shape, count) in arriving {
            if self.room_for(&bin, shape) < count {
                return None;
            }
            Self::put(self.problem, &self.shapes, &mut bin, shape, count);
        }
        Some(bin)
    }

    /// Returns whether the rules on the hostname let these pods join those of a bin or, for `None`,
    /// share an empty node.
    pub fn may_share(&self, bin: Option<&Bin>, arriving: &[(usize, u32)]) -> bool {
        let mut counts = bin.map_or_else(Default::default, |bin| bin.hostname_counts.clone());
        arriving
            .iter()
            .all(|(shape, count)| counts.try_add(self.hostname_rules(*shape), *count))
    }
}
