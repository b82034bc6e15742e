//! A strict stand-in for AWS, in front of moto or by itself.
//!
//! Unlike moto it pages every list, honours client tokens, enforces EC2's documented limits and
//! request rates, runs out of capacity, and fails on demand. It serves what moto lacks or is slow
//! at, and records every request. The account starts with three subnets, a security group,
//! [`IMAGES`], [`TYPES`] and the EKS cluster [`CLUSTER`].

mod access;
mod account;
mod direct;
mod ec2;
mod eks;
mod fleet;
mod limits;
mod policy;
mod request;
mod resources;
mod server;
mod xml;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;

pub use self::access::{Access, OPTIONAL, STOCK_POLICY};
pub use self::account::{
    CLUSTER, DISCOVERY, IMAGES, KUBERNETES_VERSION, SPOT_SHARE, TYPES, WINDOWS_LICENCE,
};
use self::ec2::Ec2;
pub use self::policy::allows;
pub use self::request::{Params, Reply, Request, Tags};
pub use self::resources::{tag_set, tags_of};
use self::server::{AccountState, SharedAccount};
pub use self::xml::items;
use crate::{Loopback, Moto};

/// What an interceptor makes happen to a request.
#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// The request gets this reply, and is not carried out.
    Answer(Reply),
    /// The request is carried out, and the caller gets a gateway's timeout.
    LoseAnswer,
}

/// A server on loopback that an AWS SDK can use as its endpoint.
pub struct StrictAws {
    state: SharedAccount,
    server: Loopback,
    moto: Option<(Moto, NamedTempFile)>,
}

impl StrictAws {
    /// Starts without moto, which is quick. It then serves only EC2, prices, public SSM parameters
    /// and EKS.
    pub fn alone(region: &str) -> Self {
        Self::start(region, None)
    }

    /// Starts in us-east-1, in front of a moto of its own that gets these environment variables.
    pub fn with_moto(variables: &[(&str, &str)]) -> Self {
        let images = NamedTempFile::new().expect("a temporary file");
        std::fs::write(&images, account::images_for_moto().to_string())
            .expect("the file is written");
        let path = [(
            "MOTO_AMIS_PATH",
            images.path().to_str().expect("a UTF-8 path"),
        )];
        Self::start(
            "us-east-1",
            Some((Moto::start_with(&[&path, variables].concat()), images)),
        )
    }

    fn start(region: &str, moto: Option<(Moto, NamedTempFile)>) -> Self {
        let ec2 = Ec2::new(region, moto.as_ref().map(|(moto, _)| moto.endpoint()));
        let state = SharedAccount(Arc::new(Mutex::new(AccountState {
            ec2,
            price_factor: 1.0,
            ..AccountState::default()
        })));
        let shared = state.clone();
        let router = axum::Router::new().fallback(move |request| shared.clone().serve(request));
        Self {
            state,
            server: Loopback::serve(router),
            moto,
        }
    }

    /// Returns the URL to give to [`crate::aws_variables`].
    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    /// Returns the moto behind this server. Calls that go straight to it are not recorded.
    pub fn moto(&self) -> &Moto {
        &self.moto.as_ref().expect("started with moto").0
    }

    /// Creates an IAM role that EC2 may assume, in moto.
    pub fn create_role(&self, name: &str) {
        let trust = r#"{"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}]}"#;
        self.ask_iam(
            "CreateRole",
            &[("RoleName", name), ("AssumeRolePolicyDocument", trust)],
        );
    }

    /// Creates an EKS access entry of a type such as `EC2_LINUX`, for a role without a path. It
    /// replaces any earlier one.
    pub fn create_access_entry(&self, role: &str, kind: &str) {
        self.state.lock().eks.put_access_entry(
            &format!("arn:aws:iam::{}:role/{role}", account::ACCOUNT),
            kind,
        );
    }

    /// Changes what `DescribeCluster` says.
    pub fn edit_cluster<T>(&self, change: impl FnOnce(&mut Value) -> T) -> T {
        change(&mut self.state.lock().ec2.eks_cluster)
    }

    /// Sends an EC2 action straight to moto, and returns its answer.
    pub fn ask_moto(&self, action: &str, params: &[(&str, &str)]) -> Value {
        self.state
            .lock()
            .ec2
            .ask_moto(action, &Params::of(params))
            .expect(action)
            .expect("started with moto")
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().log.clone()
    }

    pub fn requests_for(&self, action: &str) -> Vec<Request> {
        self.state
            .lock()
            .log
            .iter()
            .filter(|request| request.action == action)
            .cloned()
            .collect()
    }

    /// Counts the requests so far, by IAM action.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        self.state
            .lock()
            .log
            .iter()
            .for_each(|request| *counts.entry(request.action.clone()).or_default() += 1);
        counts
    }

    /// Returns the IAM actions that the requests needed and that [`STOCK_POLICY`] lacks. Those of
    /// [`OPTIONAL`] are left out.
    pub fn beyond_stock_policy(&self) -> BTreeSet<String> {
        let state = self.state.lock();
        let needed = state
            .log
            .iter()
            .flat_map(|request| &request.accesses)
            .map(|access| &access.action);
        let known = || {
            STOCK_POLICY
                .split_whitespace()
                .chain(OPTIONAL.split_whitespace())
        };
        needed
            .filter(|action| !known().any(|allowed| allowed == *action))
            .cloned()
            .collect()
    }

    /// Returns how many requests were throttled for exceeding EC2's rates of requests or instances.
    pub fn over_rate(&self) -> usize {
        let state = self.state.lock();
        state.over_rate + state.ec2.over_instance_rate
    }

    /// Returns every instance ever launched, in the form of `DescribeInstances` with a
    /// `launchTemplateName` added.
    pub fn instances(&self) -> Vec<Value> {
        self.edit("DescribeInstances", |instances| instances.clone())
    }

    /// Returns the parameters that each launch template was created with, by name.
    pub fn templates(&self) -> BTreeMap<String, Params> {
        self.state.lock().ec2.templates.clone()
    }

    /// Returns the cluster's access entries and Pod Identity associations.
    pub fn eks_resources(&self) -> Vec<Value> {
        self.state.lock().eks.all()
    }

    /// Deletes every launch template, as Karpenter's garbage collection would. moto is not told.
    pub fn lose_templates(&self) {
        self.edit("DescribeLaunchTemplates", Vec::clear);
        self.state.lock().ec2.templates.clear();
    }

    /// Changes the items that a `Describe` action lists. moto is not told.
    pub fn edit<T>(&self, action: &str, change: impl FnOnce(&mut Vec<Value>) -> T) -> T {
        change(self.state.lock().ec2.resources.edit(action))
    }

    /// Adds a hook that sees each request. The first hook that returns a fault decides. Tests also
    /// use this to answer actions that moto lacks.
    pub fn intercept(&self, interceptor: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().interceptors.push(Box::new(interceptor));
    }

    pub fn stop_intercepting(&self) {
        self.state.lock().interceptors.clear();
    }

    pub fn deny(&self, action: &'static str) {
        self.intercept(move |request| {
            if request.action == action {
                Some(Fault::Answer(Reply::denied(request)))
            } else {
                None
            }
        });
    }

    /// Makes this share of all requests be throttled, fail, or be carried out and lose the answer.
    pub fn inject_faults(&self, share: f64, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        self.intercept(move |request| {
            if random.f64() >= share {
                return None;
            }
            Some(match random.u8(..3) {
                0 => Fault::Answer(Reply::throttled(request)),
                1 => Fault::Answer(Reply::error(
                    500,
                    "InternalError",
                    "An internal error has occurred.",
                )),
                _ => Fault::LoseAnswer,
            })
        });
    }

    /// Makes launches fail for lack of capacity. `shortage` gets the instance type, zone and market
    /// (`spot`, `on-demand`...), and returns an error code if the launch is to fail.
    pub fn set_shortage(
        &self,
        shortage: impl Fn(&str, &str, &str) -> Option<&'static str> + Send + 'static,
    ) {
        self.state.lock().ec2.shortage = Some(Box::new(shortage));
    }

    /// Sets a code and message that stop every fleet inside a successful response. One override gets
    /// them, and the others get EC2's filler.
    pub fn set_fleet_error(&self, error: Option<(&'static str, &str)>) {
        self.state.lock().ec2.fleet_error = error.map(|(code, text)| (code, text.to_owned()));
    }

    /// Denies launches of any other instance type, as a service control policy can.
    pub fn allow_only_types(&self, types: &[&str]) {
        let types = types.iter().map(|name| (*name).to_owned());
        self.state.lock().ec2.allowed_types = Some(types.collect());
    }

    /// Sets how long other calls do not know of a new instance, which imitates EC2's eventual
    /// consistency.
    pub fn set_lag(&self, lag: Duration) {
        self.state.lock().ec2.lag = lag;
    }

    /// Sets the request rates, as a multiple of EC2's documented ones.
    pub fn set_rate_factor(&self, factor: f64) {
        let state = &mut *self.state.lock();
        state.rates.factor = factor;
        state.ec2.instance_rate.factor = factor;
    }

    /// Sets the prices, as a multiple of those in [`TYPES`].
    pub fn set_price_factor(&self, factor: f64) {
        let state = &mut *self.state.lock();
        state.price_factor = factor;
        *state.ec2.resources.edit("DescribeSpotPriceHistory") =
            account::spot_prices(&state.ec2.region, factor);
    }

    /// From now on, every instance, template and profile is reported as very old.
    pub fn backdate(&self) {
        self.state.lock().backdated = true;
    }
}
