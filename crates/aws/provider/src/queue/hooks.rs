//! Finds, extends and completes the lifecycle hooks of Auto Scaling groups.

use std::collections::BTreeMap;

use jiff::Timestamp;
use joiner_model::interruption::{Hook, Notice, NoticeKind, Reply};

use super::InterruptionClients;
use crate::error::Result;

/// Auto Scaling describes at most this many instances in one call.
const IDS_PER_CALL: usize = 50;

impl InterruptionClients {
    pub(super) async fn heartbeat(&self, instance_id: &str, hook: &Hook) -> Result<Reply> {
        let request = (self
            .autoscaling
            .record_lifecycle_action_heartbeat()
            .auto_scaling_group_name(&hook.group))
        .lifecycle_hook_name(&hook.name)
        .set_lifecycle_action_token(hook.token.clone())
        .instance_id(instance_id);
        outcome(
            self.session
                .send("autoscaling:RecordLifecycleActionHeartbeat", || {
                    request.clone().send()
                })
                .await,
        )
    }

    pub(super) async fn complete(&self, instance_id: &str, hook: &Hook) -> Result<Reply> {
        let request = (self
            .autoscaling
            .complete_lifecycle_action()
            .auto_scaling_group_name(&hook.group))
        .lifecycle_hook_name(&hook.name)
        .set_lifecycle_action_token(hook.token.clone())
        .instance_id(instance_id)
        .lifecycle_action_result("CONTINUE");
        outcome(
            self.session
                .send("autoscaling:CompleteLifecycleAction", || {
                    request.clone().send()
                })
                .await,
        )
    }

    pub(super) async fn waiting_hooks(&self, ids: &[String]) -> Result<Vec<Notice>> {
        let mut notices = Vec::new();
        for (group, held) in self.held_by_group(ids).await? {
            let request = || {
                self.autoscaling
                    .describe_lifecycle_hooks()
                    .auto_scaling_group_name(&group)
                    .send()
            };
            let hooks = self
                .session
                .send("autoscaling:DescribeLifecycleHooks", request)
                .await?
                .lifecycle_hooks;
            let terminating = (hooks.into_iter().flatten()).filter(|hook| {
                hook.lifecycle_transition() == Some("autoscaling:EC2_INSTANCE_TERMINATING")
            });
            for name in terminating.filter_map(|hook| hook.lifecycle_hook_name) {
                let kind = NoticeKind::GroupTerminating(Hook {
                    group: group.clone(),
                    name,
                    token: None,
                });
                let notice = |id: &String| Notice {
                    instance_id: id.clone(),
                    time: Timestamp::now(),
                    kind: kind.clone(),
                };
                notices.extend(held.iter().map(notice));
            }
        }
        Ok(notices)
    }

    /// Returns the instances whose termination waits for a hook, by their group.
    async fn held_by_group(&self, ids: &[String]) -> Result<BTreeMap<String, Vec<String>>> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        for ids in ids.chunks(IDS_PER_CALL) {
            let request = self
                .autoscaling
                .describe_auto_scaling_instances()
                .set_instance_ids(Some(ids.to_vec()));
            let page = |token| request.clone().set_next_token(token).send();
            let action = "autoscaling:DescribeAutoScalingInstances";
            let members = self
                .session
                .list(action, page, |page| {
                    (page.auto_scaling_instances, page.next_token)
                })
                .await?;
            for member in members
                .into_iter()
                .filter(|member| member.lifecycle_state() == Some("Terminating:Wait"))
            {
                if let (Some(group), Some(id)) =
                    (member.auto_scaling_group_name, member.instance_id)
                {
                    held.entry(group).or_default().push(id);
                }
            }
        }
        Ok(held)
    }
}

/// Auto Scaling has no code of its own for an action that has timed out or was completed.
fn outcome<T>(result: Result<T>) -> Result<Reply> {
    match result {
        Err(error) if error.code == "ValidationError" => Ok(Reply::HookGone),
        other => other.map(|_| Reply::Done),
    }
}
