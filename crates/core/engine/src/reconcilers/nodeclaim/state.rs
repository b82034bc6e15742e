//! The states of a NodeClaim's life, and the transitions between them.
//!
//! The state adds to the NodeClaim object what only the cloud's replies can show: whether an
//! instance may exist that nobody has seen, and how far a termination has come. Registration and
//! initialization are read off the Node, so both happen in `Launched`.
//!
//! | From | Event | To |
//! |---|---|---|
//! | `Launching`, `Ambiguous` | `ReplyLost`, `TokenMismatch` | `Ambiguous` |
//! | `Ambiguous` | `TokenSpent` | `Launching` |
//! | `Launching`, `Ambiguous` | `InstanceFound` | `Launched` |
//! | any | `HasInstance` | `Launched`, or `NodeMissing` if its registered Node is gone |
//! | `Ambiguous`, `Canceling` | `Deleted` with no provider id | `Canceling` |
//! | any other state before `Terminating` | `Deleted` | `Terminating` |
//! | `Terminating`, `Canceling` | `ReplyLost`, `TokenMismatch` | `Canceling` |
//! | `Canceling` | `TokenSpent`, `InstanceFound` | `Terminating` |
//! | `Terminating` | `InstanceShuttingDown` | `ShuttingDown` |
//! | `Terminating`, `ShuttingDown` | `InstanceGone` | `Terminated` |
//! | `Ambiguous`, `Canceling` | `HasNoInstance` | `Ambiguous` |
//! | `Launched`, `NodeMissing` | `HasNoInstance` | `Ambiguous` |
//! | any other | `HasNoInstance` | `Launching` |
//!
//! Any other event leaves the state as it is, though it may update the [`AmbiguousLaunch`] in it.
//! The cache shows the controller's own writes at once, so a write that the API server refuses
//! takes a NodeClaim backwards. That is why `HasInstance` and `HasNoInstance` apply in every state.

use std::sync::Arc;

use joiner_model::cloud::Launch;
use joiner_model::{SignedDuration, Timestamp};

use crate::time::seconds;

/// EC2 may take this long to show a new instance. Garbage collection finds any that take longer.
pub(super) const VISIBLE_WITHIN: SignedDuration = seconds(60);

/// Where a NodeClaim is in its life.
#[derive(Debug, Default, PartialEq)]
pub(super) enum State {
    /// It has no instance, and no finished call can have launched one.
    #[default]
    Launching,
    /// It has no provider id, but an instance may exist.
    Ambiguous(AmbiguousLaunch),
    /// It has an instance, whose Node is registering, initializing or running.
    Launched,
    /// Its Node had registered, and has been removed without the NodeClaim being deleted.
    NodeMissing { since: Timestamp },
    /// It was deleted while an instance may exist. It keeps its finalizer until that is settled.
    Canceling(AmbiguousLaunch),
    /// It is deleted. If it has an instance, that still runs for all that is known.
    Terminating,
    /// It is deleted, and EC2 is shutting its instance down.
    ShuttingDown,
    /// It is deleted, and its instance is gone.
    Terminated,
}

/// Something that the NodeClaim object or a reply from the cloud has shown.
#[derive(Debug)]
pub(super) enum LifecycleEvent {
    /// The object is not deleted and has no provider id.
    HasNoInstance,
    /// The object is not deleted and has a provider id.
    HasInstance {
        node_is_missing: bool,
    },
    /// The object is deleted.
    Deleted {
        has_instance: bool,
    },
    /// This launch is being sent.
    LaunchSent(Arc<Launch>),
    /// This launch got no clear reply, so it may have created an instance.
    ReplyLost(Arc<Launch>),
    /// An earlier call used the client token with other parameters.
    TokenMismatch,
    /// No call with the client token did or will launch an instance.
    TokenSpent,
    /// The last launch found no capacity, so it must not be repeated as it was.
    NoCapacity,
    /// A lookup found no instance that is certain to be this NodeClaim's.
    NothingFound,
    /// A launch or a lookup returned the instance.
    InstanceFound,
    InstanceShuttingDown,
    InstanceGone,
}

impl State {
    /// Follows the table at the head of this file.
    pub fn apply(&mut self, event: LifecycleEvent, now: Timestamp) {
        use State::*;
        *self = match (std::mem::take(self), event) {
            (Ambiguous(launch) | Canceling(launch), LifecycleEvent::HasNoInstance) => {
                Ambiguous(launch)
            }
            (Launched | NodeMissing { .. }, LifecycleEvent::HasNoInstance) => {
                Ambiguous(AmbiguousLaunch::new(now))
            }
            (_, LifecycleEvent::HasNoInstance) => Launching,

            (
                NodeMissing { since },
                LifecycleEvent::HasInstance {
                    node_is_missing: true,
                },
            ) => NodeMissing { since },
            (
                _,
                LifecycleEvent::HasInstance {
                    node_is_missing: true,
                },
            ) => NodeMissing { since: now },
            (
                _,
                LifecycleEvent::HasInstance {
                    node_is_missing: false,
                },
            ) => Launched,

            (
                Ambiguous(launch) | Canceling(launch),
                LifecycleEvent::Deleted {
                    has_instance: false,
                },
            ) => Canceling(launch),
            (
                Launching | Ambiguous(_) | Launched | NodeMissing { .. } | Canceling(_),
                LifecycleEvent::Deleted { .. },
            ) => Terminating,

            (Launching | Ambiguous(_), LifecycleEvent::InstanceFound) => Launched,
            (Ambiguous(_), LifecycleEvent::TokenSpent) => Launching,
            (Canceling(_), LifecycleEvent::InstanceFound | LifecycleEvent::TokenSpent) => {
                Terminating
            }

            (Launching, event @ (LifecycleEvent::ReplyLost(_) | LifecycleEvent::TokenMismatch)) => {
                Ambiguous(AmbiguousLaunch::new(now).after(event, now))
            }
            (
                Terminating,
                event @ (LifecycleEvent::ReplyLost(_) | LifecycleEvent::TokenMismatch),
            ) => Canceling(AmbiguousLaunch::new(now).after(event, now)),
            (Ambiguous(launch), event) => Ambiguous(launch.after(event, now)),
            (Canceling(launch), event) => Canceling(launch.after(event, now)),

            (Terminating, LifecycleEvent::InstanceShuttingDown) => ShuttingDown,
            (Terminating | ShuttingDown, LifecycleEvent::InstanceGone) => Terminated,

            (unchanged, _) => unchanged,
        };
    }

    pub fn is_deleted(&self) -> bool {
        matches!(
            self,
            Self::Canceling(_) | Self::Terminating | Self::ShuttingDown | Self::Terminated
        )
    }

    pub fn ambiguous_launch(&self) -> Option<&AmbiguousLaunch> {
        match self {
            Self::Ambiguous(launch) | Self::Canceling(launch) => Some(launch),
            _ => None,
        }
    }
}

/// A launch that may have created an instance that nobody has seen yet.
#[derive(Debug, PartialEq)]
pub(super) struct AmbiguousLaunch {
    /// No instance can have been launched after this time.
    since: Timestamp,
    /// When the last lookup that found nothing was answered.
    pub last_lookup: Option<Timestamp>,
    /// Whether the client token cannot be used again, so that only lookups can settle the matter.
    pub token_is_lost: bool,
    /// The last launch. It is repeated unchanged, because EC2 recognises a client token only with
    /// the same parameters.
    pub request: Option<Arc<Launch>>,
}

impl AmbiguousLaunch {
    pub fn new(since: Timestamp) -> Self {
        Self {
            since,
            last_lookup: None,
            token_is_lost: false,
            request: None,
        }
    }

    /// Whether a lookup found nothing although any instance would have shown by then.
    pub fn launched_nothing(&self) -> bool {
        self.last_lookup
            .is_some_and(|lookup| lookup.duration_since(self.since) >= VISIBLE_WITHIN)
    }

    fn after(self, event: LifecycleEvent, now: Timestamp) -> Self {
        match event {
            LifecycleEvent::LaunchSent(request) => Self {
                request: Some(request),
                ..self
            },
            LifecycleEvent::ReplyLost(request) => Self {
                request: Some(request),
                ..Self::new(now)
            },
            LifecycleEvent::TokenMismatch => Self {
                token_is_lost: true,
                ..Self::new(self.since)
            },
            LifecycleEvent::NoCapacity => Self {
                request: None,
                ..self
            },
            LifecycleEvent::NothingFound => Self {
                last_lookup: Some(now),
                ..self
            },
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Starts in `Launching`, and applies each event at its second.
    fn after(events: impl IntoIterator<Item = (i64, LifecycleEvent)>) -> State {
        let mut state = State::Launching;
        for (second, event) in events {
            state.apply(event, at(second));
        }
        state
    }

    fn lost() -> LifecycleEvent {
        LifecycleEvent::ReplyLost(Arc::default())
    }

    #[test]
    fn a_nodeclaim_is_launched_and_terminated() {
        let mut state = State::Launching;
        for (event, next) in [
            (LifecycleEvent::LaunchSent(Arc::default()), State::Launching),
            (LifecycleEvent::InstanceFound, State::Launched),
            (
                LifecycleEvent::Deleted { has_instance: true },
                State::Terminating,
            ),
            (LifecycleEvent::InstanceShuttingDown, State::ShuttingDown),
            (
                LifecycleEvent::Deleted { has_instance: true },
                State::ShuttingDown,
            ),
            (LifecycleEvent::InstanceGone, State::Terminated),
            (
                LifecycleEvent::Deleted { has_instance: true },
                State::Terminated,
            ),
        ] {
            state.apply(event, at(0));
            assert_eq!(state, next);
        }
    }

    #[test]
    fn a_lost_reply_is_settled_only_by_a_lookup_a_minute_later() {
        let is_settled = |state: State| state.ambiguous_launch().unwrap().launched_nothing();
        assert!(!is_settled(after([
            (0, lost()),
            (59, LifecycleEvent::NothingFound)
        ])));
        assert!(is_settled(after([
            (0, lost()),
            (60, LifecycleEvent::NothingFound)
        ])));
        assert!(!is_settled(after([
            (0, lost()),
            (30, lost()),
            (60, LifecycleEvent::NothingFound)
        ])));
        assert!(is_settled(after([
            (0, lost()),
            (30, LifecycleEvent::TokenMismatch),
            (60, LifecycleEvent::NothingFound)
        ])));
    }

    #[test]
    fn a_reply_that_is_lost_before_or_after_the_deletion_keeps_the_nodeclaim() {
        let deleted = || LifecycleEvent::Deleted {
            has_instance: false,
        };
        for events in [[lost(), deleted()], [deleted(), lost()]] {
            let mut state = after(events.map(|event| (0, event)));
            assert!(matches!(state, State::Canceling(_)), "{state:?}");
            state.apply(LifecycleEvent::InstanceFound, at(1));
            assert_eq!(state, State::Terminating);
        }
    }

    #[test]
    fn a_refused_deletion_does_not_forget_an_ambiguous_launch() {
        let state = after([
            (0, lost()),
            (
                1,
                LifecycleEvent::Deleted {
                    has_instance: false,
                },
            ),
            (2, LifecycleEvent::HasNoInstance),
        ]);
        assert_eq!(state, after([(0, lost())]));
    }

    #[test]
    fn a_node_is_missing_since_it_was_last_seen_to_go() {
        let node = |node_is_missing| LifecycleEvent::HasInstance { node_is_missing };
        let state = after([
            (0, node(true)),
            (1, node(false)),
            (2, node(true)),
            (3, node(true)),
        ]);
        assert_eq!(state, State::NodeMissing { since: at(2) });
    }
}
