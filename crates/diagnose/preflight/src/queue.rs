//! Checks that interruption notices will reach the SQS queue.

use joiner_model::preflight::CheckResult;
use serde_json::Value;

use crate::Fact;
use crate::outcome::{CheckOutcome, failed, listed, passed, result, warning, worst};
use crate::policy::{IamRequest, Tristate, one_or_many};

pub(super) const NAME: &str = "interruption-queue";
const FIX: &str =
    "run `joiner infra apply --only queue`, and give the controller the queue that it names";
/// The source and detail type of each event that the queue should get. Without the first, spot
/// nodes are terminated without a drain.
const EVENTS: [(&str, &str); 4] = [
    ("aws.ec2", "EC2 Spot Instance Interruption Warning"),
    ("aws.ec2", "EC2 Instance Rebalance Recommendation"),
    ("aws.ec2", "EC2 Instance State-change Notification"),
    ("aws.health", "AWS Health Event"),
];

/// What AWS says about the interruption queue.
#[derive(Debug, Clone)]
pub struct QueueFacts {
    pub arn: String,
    pub policy: Value,
    pub kms_key: Option<String>,
    /// The rules of the default event bus that send to the queue.
    pub rules: Fact<Vec<QueueRule>>,
}

/// An EventBridge rule that sends to the queue.
#[derive(Debug, Clone, Default)]
pub struct QueueRule {
    pub enabled: bool,
    pub pattern: Value,
}

/// Checks the interruption queue. `name` is the controller's setting, and `queue` is `None` if SQS
/// has no queue of that name.
pub fn check_queue(name: Fact<Option<&str>>, queue: &Fact<Option<QueueFacts>>) -> CheckResult {
    let outcome = name.and_then(|name| match (name, queue) {
        (None, _) => warning(
            None,
            "no queue is set, so spot nodes end without being drained",
            FIX,
        ),
        (Some(name), Ok(None)) => failed(None, format!("SQS has no queue {name}"), FIX),
        (Some(name), Ok(Some(queue))) => worst([delivery(name, queue), rules(name, queue)]),
        (Some(_), Err(unknown)) => Err(unknown.into()),
    });
    result(NAME, &[], outcome).unwrap_or_default()
}

fn delivery(name: &str, queue: &QueueFacts) -> Fact<CheckOutcome> {
    let action = "sqs:SendMessage";
    let principals = &["events.amazonaws.com"];
    let request = IamRequest {
        action,
        resource: Some(&queue.arn),
        principals,
        trusts_conditions: true,
    };
    if request.is_allowed_by([&queue.policy]) == Tristate::No {
        failed(
            None,
            format!("the policy of {name} does not let events.amazonaws.com send to it"),
            FIX,
        )
    } else if queue
        .kms_key
        .as_ref()
        .is_some_and(|key| key.ends_with("alias/aws/sqs"))
    {
        failed(
            None,
            format!("EventBridge cannot write to {name} under the key alias/aws/sqs"),
            "use SQS's own encryption",
        )
    } else {
        passed(format!("{name} gets every kind of warning"))
    }
}

fn rules(name: &str, queue: &QueueFacts) -> Fact<CheckOutcome> {
    let rules = queue.rules.as_ref()?;
    let takes = |field: &Value, value: &str| {
        field.is_null()
            || one_or_many(field).iter().any(|it| {
                *it == value
                    || it["prefix"]
                        .as_str()
                        .is_some_and(|start| value.starts_with(start))
            })
    };
    let is_sent = |(source, kind): &(&str, &str)| {
        let patterns = rules
            .iter()
            .filter(|rule| rule.enabled && rule.pattern.is_object())
            .map(|rule| &rule.pattern);
        patterns.into_iter().any(|pattern| {
            takes(&pattern["source"], source) && takes(&pattern["detail-type"], kind)
        })
    };
    let missing: Vec<_> = EVENTS
        .iter()
        .filter(|event| !is_sent(event))
        .map(|(_, kind)| *kind)
        .collect();
    let message = format!(
        "no enabled rule sends {name} these events: {}",
        listed(&missing)
    );
    match missing.first() {
        None => passed(""),
        Some(first) if *first == EVENTS[0].1 => failed(None, message, FIX),
        Some(_) => warning(None, message, FIX),
    }
}
