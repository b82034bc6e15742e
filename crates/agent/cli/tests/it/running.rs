//! Runs the real program against the strict stand-in for CloudWatch.

use std::process::Command;

use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::{Process, aws_variables, eventually, until};
use serde_json::Value;

use crate::node::Node;

/// A node, and the CloudWatch that it ships to. No test may break one of CloudWatch's rules.
pub struct Site {
    pub node: Node,
    pub cloudwatch: CloudWatch,
}

impl Site {
    pub fn new() -> Self {
        Self {
            node: Node::new(),
            cloudwatch: CloudWatch::start(),
        }
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.node.run();
        command
            .envs(aws_variables(&self.cloudwatch.endpoint()))
            .args(flags);
        command
    }

    pub fn spawn(&self, command: &mut Command) -> Process {
        Process::spawn(
            command,
            &self.node.path(&format!("agent-{}.log", fastrand::u64(..))),
        )
    }

    pub fn start(&self, flags: &[&str]) -> Process {
        self.spawn(&mut self.command(flags))
    }

    /// Ships what is there, and returns the agent's own log.
    pub fn once(&self, flags: &[&str]) -> String {
        let mut agent = self.spawn(self.command(flags).arg("--once"));
        assert!(
            eventually("the agent to finish", || agent.exit_status()).success(),
            "{}",
            agent.log()
        );
        agent.log()
    }

    pub fn records(&self) -> Vec<Value> {
        self.cloudwatch
            .service()
            .events()
            .map(|event| serde_json::from_str(&event.message).unwrap())
            .collect()
    }

    pub fn logs(&self) -> Vec<String> {
        self.records()
            .iter()
            .map(|record| record["log"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn wait_for(&self, text: &str) {
        until(text, || {
            self.cloudwatch
                .service()
                .events()
                .any(|event| event.message.contains(text))
        });
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.cloudwatch.service().violations, []);
        }
    }
}
