//! Reads the bodies of the interruption queue's messages, and writes them for the simulator.

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use joiner_apimachinery::json::items;
use serde_json::{Value, json};

use super::{Hook, MaintenanceCode, Notice, NoticeKind, Power};

const SPOT: &str = "EC2 Spot Instance Interruption Warning";
const REBALANCE: &str = "EC2 Instance Rebalance Recommendation";
const STATE: &str = "EC2 Instance State-change Notification";
const RESERVATION: &str = "EC2 Capacity Reservation Instance Interruption Warning";
const HEALTH: &str = "AWS Health Event";
const TERMINATING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";
const LAUNCHING: &str = "autoscaling:EC2_INSTANCE_LAUNCHING";

/// What the body of one message says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    /// The list is empty for an event that needs no action, such as an instance that starts.
    Notices(Vec<Notice>),
    /// The body cannot be read. The reason never quotes it.
    Garbage(String),
}

/// Reads an EventBridge event or a notification of an Auto Scaling group, bare or wrapped by SNS.
/// `received` stands in for a time that is missing or lies in the future.
pub fn parse(body: &str, received: Timestamp) -> Parsed {
    let read = |text: &str| {
        serde_json::from_str::<Value>(text).map_err(|error| format!("not JSON: {error}"))
    };
    read(body)
        .and_then(|outer| outer["Message"].as_str().map(read).unwrap_or(Ok(outer)))
        .and_then(|event| notices(&event, received))
        .map_or_else(Parsed::Garbage, Parsed::Notices)
}

fn notices(event: &Value, received: Timestamp) -> Result<Vec<Notice>, String> {
    let stated = event["time"]
        .as_str()
        .or(event["Time"].as_str())
        .and_then(|time| time.parse().ok());
    let time = stated.map_or(received, |stated: Timestamp| stated.min(received));
    if event["Event"] == "autoscaling:TEST_NOTIFICATION" {
        return Ok(Vec::new());
    }
    if event.get("LifecycleTransition").is_some() {
        return lifecycle(event, time);
    }
    if event["version"] != "0" {
        return Err("not an event of version 0".into());
    }
    let detail = &event["detail"];
    let kind = match (text(event, "source")?, text(event, "detail-type")?) {
        ("aws.ec2", SPOT) => NoticeKind::Spot {
            hibernate: detail["instance-action"] == "hibernate",
        },
        ("aws.ec2", REBALANCE) => NoticeKind::Rebalance,
        ("aws.ec2", RESERVATION) => NoticeKind::Reservation,
        ("aws.ec2", STATE) => match Power::of(text(detail, "state")?) {
            Power::Stopped => NoticeKind::Stopped,
            Power::Terminated => NoticeKind::Terminated,
            Power::On => return Ok(Vec::new()),
        },
        ("aws.health", HEALTH) => return Ok(health(detail, time)),
        ("aws.autoscaling", _) if detail.get("LifecycleTransition").is_some() => {
            return lifecycle(detail, time);
        }
        _ => return Ok(Vec::new()),
    };
    Ok(vec![Notice {
        instance_id: text(detail, "instance-id")?.to_owned(),
        time,
        kind,
    }])
}

fn text<'a>(object: &'a Value, key: &str) -> Result<&'a str, String> {
    object[key]
        .as_str()
        .filter(|text| !text.is_empty())
        .ok_or_else(|| format!("{key} is missing"))
}

fn lifecycle(detail: &Value, time: Timestamp) -> Result<Vec<Notice>, String> {
    let hook = Hook {
        group: text(detail, "AutoScalingGroupName")?.to_owned(),
        name: text(detail, "LifecycleHookName")?.to_owned(),
        token: text(detail, "LifecycleActionToken").ok().map(str::to_owned),
    };
    let kind = match text(detail, "LifecycleTransition")? {
        TERMINATING => NoticeKind::GroupTerminating(hook),
        // An instance that starts into a warm pool never becomes a node.
        LAUNCHING if detail["Destination"] != "WarmPool" => NoticeKind::GroupLaunching(hook),
        _ => return Ok(Vec::new()),
    };
    Ok(vec![Notice {
        instance_id: text(detail, "EC2InstanceId")?.to_owned(),
        time,
        kind,
    }])
}

fn health(detail: &Value, time: Timestamp) -> Vec<Notice> {
    if detail["service"] != "EC2" || detail["eventTypeCategory"] != "scheduledChange" {
        return Vec::new();
    }
    // AWS's own examples name the wrong day of the week.
    let parser = DateTimeParser::new().relaxed_weekday(true);
    let start = detail["startTime"]
        .as_str()
        .and_then(|at| parser.parse_timestamp(at).or_else(|_| at.parse()).ok());
    let code = MaintenanceCode::of(detail["eventTypeCode"].as_str().unwrap_or_default());
    let entities = items(&detail["affectedEntities"]);
    let notice = |entity: &Value| {
        let closed = detail["statusCode"] == "closed" || entity["status"] == "RESOLVED";
        let kind = if closed {
            NoticeKind::MaintenanceClosed
        } else {
            NoticeKind::Maintenance {
                code,
                start: start.unwrap_or(time),
            }
        };
        Some(Notice {
            instance_id: entity["entityValue"].as_str()?.to_owned(),
            time,
            kind,
        })
    };
    entities.filter_map(notice).collect()
}

impl Notice {
    /// Returns the EventBridge event that gives this notice, for simulations. A failed status check
    /// has none.
    pub fn to_event(&self) -> Option<Value> {
        let id = &self.instance_id;
        let action = |action: &str| json!({"instance-id": id, "instance-action": action});
        let state = |state: &str| json!({"instance-id": id, "state": state});
        let health = |status: &str, code: Value, start: Timestamp| {
            json!({
                "service": "EC2",
                "eventTypeCategory": "scheduledChange",
                "statusCode": status,
                "eventTypeCode": code,
                "startTime": start.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string(),
                "affectedEntities": [{"entityValue": id}],
            })
        };
        let hook = |hook: &Hook, transition: &str| {
            json!({
                "EC2InstanceId": id,
                "AutoScalingGroupName": hook.group,
                "LifecycleHookName": hook.name,
                "LifecycleActionToken": hook.token,
                "LifecycleTransition": transition,
            })
        };
        let (source, detail_type, detail) = match &self.kind {
            NoticeKind::Spot { hibernate: true } => ("aws.ec2", SPOT, action("hibernate")),
            NoticeKind::Spot { hibernate: false } => ("aws.ec2", SPOT, action("terminate")),
            NoticeKind::Reservation => ("aws.ec2", RESERVATION, action("terminate")),
            NoticeKind::Rebalance => ("aws.ec2", REBALANCE, json!({"instance-id": id})),
            NoticeKind::Stopped => ("aws.ec2", STATE, state("stopping")),
            NoticeKind::Terminated => ("aws.ec2", STATE, state("shutting-down")),
            NoticeKind::Maintenance { code, start } => (
                "aws.health",
                HEALTH,
                health("upcoming", json!(code), *start),
            ),
            NoticeKind::MaintenanceClosed => (
                "aws.health",
                HEALTH,
                health("closed", Value::Null, self.time),
            ),
            NoticeKind::GroupTerminating(held) => (
                "aws.autoscaling",
                "EC2 Instance-terminate Lifecycle Action",
                hook(held, TERMINATING),
            ),
            NoticeKind::GroupLaunching(held) => (
                "aws.autoscaling",
                "EC2 Instance-launch Lifecycle Action",
                hook(held, LAUNCHING),
            ),
            NoticeKind::Impaired { .. } => return None,
        };
        Some(json!({
            "version": "0",
            "source": source,
            "detail-type": detail_type,
            "time": self.time,
            "detail": detail,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        time.parse().unwrap()
    }

    fn read(body: &Value) -> Parsed {
        parse(&body.to_string(), at("2026-03-01T12:00:00Z"))
    }

    fn one(time: &str, kind: NoticeKind) -> Parsed {
        Parsed::Notices(vec![Notice {
            instance_id: "i-1".into(),
            time: at(time),
            kind,
        }])
    }

    #[test]
    fn a_warning_keeps_its_own_time_unless_that_is_in_the_future() {
        let warning = |time: &str| {
            read(&json!({
                "version": "0",
                "source": "aws.ec2",
                "detail-type": "EC2 Spot Instance Interruption Warning",
                "time": time,
                "detail": {"instance-id": "i-1", "instance-action": "hibernate"},
            }))
        };
        let kind = NoticeKind::Spot { hibernate: true };
        assert_eq!(
            warning("2026-03-01T11:59:00Z"),
            one("2026-03-01T11:59:00Z", kind.clone())
        );
        assert_eq!(
            warning("9999-01-01T00:00:00Z"),
            one("2026-03-01T12:00:00Z", kind.clone())
        );
        assert_eq!(warning("soon"), one("2026-03-01T12:00:00Z", kind));
    }

    #[test]
    fn a_lifecycle_action_comes_in_three_shapes() {
        let bare = json!({
            "EC2InstanceId": "i-1",
            "AutoScalingGroupName": "g",
            "LifecycleHookName": "h",
            "LifecycleActionToken": "t",
            "LifecycleTransition": "autoscaling:EC2_INSTANCE_TERMINATING",
        });
        let event = json!({"version": "0", "source": "aws.autoscaling",
            "detail-type": "EC2 Instance-terminate Lifecycle Action", "detail": bare});
        let wrapped = json!({"Type": "Notification", "Message": bare.to_string()});
        let hook = Hook {
            group: "g".into(),
            name: "h".into(),
            token: Some("t".into()),
        };
        for body in [bare, event, wrapped] {
            assert_eq!(
                read(&body),
                one(
                    "2026-03-01T12:00:00Z",
                    NoticeKind::GroupTerminating(hook.clone())
                )
            );
        }
        assert_eq!(
            read(&json!({"Event": "autoscaling:TEST_NOTIFICATION"})),
            Parsed::Notices(vec![])
        );
    }

    #[test]
    fn a_health_event_gives_a_notice_for_each_instance() {
        let mut event = json!({
            "version": "0",
            "source": "aws.health",
            "detail-type": "AWS Health Event",
            "detail": {
                "service": "EC2",
                "eventTypeCategory": "scheduledChange",
                "eventTypeCode": "AWS_EC2_INSTANCE_STOP_SCHEDULED",
                "startTime": "Sat, 05 Jun 2016 15:10:09 GMT",
                "affectedEntities": [
                    {"entityValue": "i-1"},
                    {},
                    {"entityValue": "i-2", "status": "RESOLVED"},
                ],
            },
        });
        let Parsed::Notices(notices) = read(&event) else {
            panic!("garbage")
        };
        let kinds: Vec<_> = notices
            .into_iter()
            .map(|notice| (notice.instance_id, notice.kind))
            .collect();
        let due = NoticeKind::Maintenance {
            code: MaintenanceCode::InstanceStop,
            start: at("2016-06-05T15:10:09Z"),
        };
        assert_eq!(
            kinds,
            [
                ("i-1".into(), due),
                ("i-2".into(), NoticeKind::MaintenanceClosed)
            ]
        );
        event["detail"]["service"] = json!("RDS");
        assert_eq!(read(&event), Parsed::Notices(vec![]));
    }

    #[test]
    fn every_event_reads_back() {
        let time = "2026-02-01T00:00:00Z";
        let hook = Hook {
            group: "g".into(),
            name: "h".into(),
            token: None,
        };
        for kind in [
            NoticeKind::Spot { hibernate: false },
            NoticeKind::Reservation,
            NoticeKind::Rebalance,
            NoticeKind::Stopped,
            NoticeKind::Terminated,
            NoticeKind::Maintenance {
                code: MaintenanceCode::SystemReboot,
                start: at("2026-04-01T00:00:00Z"),
            },
            NoticeKind::MaintenanceClosed,
            NoticeKind::GroupTerminating(hook.clone()),
            NoticeKind::GroupLaunching(hook),
        ] {
            let notice = Notice {
                instance_id: "i-1".into(),
                time: at(time),
                kind: kind.clone(),
            };
            assert_eq!(read(&notice.to_event().unwrap()), one(time, kind));
        }
    }

    #[test]
    fn garbage_is_named_as_such() {
        let no_instance =
            json!({"version": "0", "source": "aws.ec2", "detail-type": REBALANCE, "detail": []});
        for body in [
            "",
            "null",
            "[1]",
            r#"{"Message": "{"}"#,
            r#"{"version": "1"}"#,
            &"[".repeat(100_000),
        ] {
            assert!(
                matches!(parse(body, Timestamp::UNIX_EPOCH), Parsed::Garbage(_)),
                "{body}"
            );
        }
        assert_eq!(
            read(&no_instance),
            Parsed::Garbage("instance-id is missing".into())
        );
    }
}
