//! What keeps a pool's pods running when EC2 reclaims spot instances.

/// How much of a pool must not be spot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OnDemandFloor {
    Nodes(u32),
    /// This share of the pool's nodes, and of its CPU, from 0 to 1.
    Share(f64),
}

impl Default for OnDemandFloor {
    fn default() -> Self {
        Self::Nodes(0)
    }
}

/// The largest shares of a pool's spot CPU that one reclaim may take, from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SpotShares {
    pub zone: f64,
    /// A spot pool is one instance type in one zone.
    pub spot_pool: f64,
}

impl SpotShares {
    /// The shares apply to a NodePool with at least this many spot nodes.
    pub const FROM_NODES: i64 = 6;
}

impl Default for SpotShares {
    fn default() -> Self {
        Self {
            zone: 0.6,
            spot_pool: 1.0 / 3.0,
        }
    }
}
