//! A strict stand-in for AWS, in front of moto or by itself.
//!
//! Unlike moto it pages every list, honours client tokens, enforces EC2's documented limits and request rates, runs
//! out of capacity, and fails on demand. It serves what moto lacks or is slow at, and records every request.
//! The account starts with three subnets, a security group, [`IMAGES`], [`TYPES`] and the EKS cluster [`CLUSTER`].

mod access;
mod account;
mod direct;
mod ec2;
mod eks;
mod fleet;
mod limits;
mod memory;
mod policy;
mod request;
mod server;
mod xml;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tempfile::NamedTempFile;

pub use self::access::{Access, OPTIONAL, STOCK_POLICY};
pub use self::account::{CLUSTER, DISCOVERY, IMAGES, KUBERNETES_VERSION, SPOT_SHARE, TYPES, WINDOWS_LICENCE};
use self::ec2::Ec2;
pub use self::memory::{tag_set, tags_of};
pub use self::policy::allows;
pub use self::request::{Params, Reply, Request, Tags};
use self::server::{Shared, State};
pub use self::xml::items;
use crate::{Loopback, Moto};

#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// This is the answer, and nothing is done.
    Answer(Reply),
    /// The request is carried out, and the caller gets a gateway's timeout.
    LoseAnswer,
}

pub struct StrictAws {
    state: Shared,
    server: Loopback,
    moto: Option<(Moto, NamedTempFile)>,
}

impl StrictAws {
    /// Without moto, which is quick: EC2, prices, public parameters and EKS only.
    pub fn alone(region: &str) -> Self {
        Self::start(region, None)
    }

    /// In us-east-1, in front of a moto of its own, started with these variables.
    pub fn with_moto(variables: &[(&str, &str)]) -> Self {
        let images = NamedTempFile::new().expect("a temporary file");
        std::fs::write(&images, account::images_for_moto().to_string()).expect("the file is written");
        let path = [("MOTO_AMIS_PATH", images.path().to_str().expect("a UTF-8 path"))];
        Self::start("us-east-1", Some((Moto::start_with(&[&path, variables].concat()), images)))
    }

    fn start(region: &str, moto: Option<(Moto, NamedTempFile)>) -> Self {
        let ec2 = Ec2::new(region, moto.as_ref().map(|(moto, _)| moto.endpoint()));
        let state = Shared(Arc::new(Mutex::new(State { ec2, price_factor: 1.0, ..State::default() })));
        let shared = state.clone();
        let router = axum::Router::new().fallback(move |request| shared.clone().serve(request));
        Self { state, server: Loopback::serve(router), moto }
    }

    /// For [`crate::aws_variables`].
    pub fn endpoint(&self) -> String {
        self.server.endpoint()
    }

    /// To set things up without being recorded.
    pub fn moto(&self) -> &Moto {
        &self.moto.as_ref().expect("started with moto").0
    }

    /// In moto's IAM.
    pub fn create_role(&self, name: &str) {
        let trust = r#"{"Version": "2012-10-17", "Statement": [
            {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}]}"#;
        self.ask_iam("CreateRole", &[("RoleName", name), ("AssumeRolePolicyDocument", trust)]);
    }

    /// Of a type such as `EC2_LINUX`, for a role without a path. It replaces any earlier one.
    pub fn create_access_entry(&self, role: &str, kind: &str) {
        self.state.lock().eks.put_access_entry(&format!("arn:aws:iam::{}:role/{role}", account::ACCOUNT), kind);
    }

    /// Changes what `DescribeCluster` says.
    pub fn edit_cluster<T>(&self, change: impl FnOnce(&mut Value) -> T) -> T {
        change(&mut self.state.lock().ec2.eks_cluster)
    }

    /// What moto itself says to an EC2 action.
    pub fn ask_moto(&self, action: &str, params: &[(&str, &str)]) -> Value {
        self.state.lock().ec2.ask_moto(action, &Params::of(params)).expect(action).expect("started with moto")
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().log.clone()
    }

    pub fn requests_for(&self, action: &str) -> Vec<Request> {
        self.state.lock().log.iter().filter(|request| request.action == action).cloned().collect()
    }

    /// By action.
    pub fn counts(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        self.state.lock().log.iter().for_each(|request| *counts.entry(request.action.clone()).or_default() += 1);
        counts
    }

    /// The actions that were needed, and that [`STOCK_POLICY`] lacks. [`OPTIONAL`] ones are not needed.
    pub fn beyond_stock_policy(&self) -> BTreeSet<String> {
        let state = self.state.lock();
        let needed = state.log.iter().flat_map(|request| &request.accesses).map(|access| &access.action);
        let known = || STOCK_POLICY.split_whitespace().chain(OPTIONAL.split_whitespace());
        needed.filter(|action| !known().any(|allowed| allowed == *action)).cloned().collect()
    }

    /// How many requests were throttled for passing a request rate.
    pub fn over_rate(&self) -> usize {
        self.state.lock().over_rate
    }

    /// Every instance ever launched, as `DescribeInstances` has them, with a `launchTemplateName`.
    pub fn instances(&self) -> Vec<Value> {
        self.edit("DescribeInstances", |instances| instances.clone())
    }

    /// The parameters that each launch template was created with, by name.
    pub fn templates(&self) -> BTreeMap<String, Params> {
        self.state.lock().ec2.templates.clone()
    }

    /// The cluster's access entries and Pod Identity associations.
    pub fn eks_resources(&self) -> Vec<Value> {
        self.state.lock().eks.all()
    }

    /// As Karpenter's sweep would. moto is not told.
    pub fn lose_templates(&self) {
        self.edit("DescribeLaunchTemplates", Vec::clear);
        self.state.lock().ec2.templates.clear();
    }

    /// Changes the items that a `Describe` action lists. moto is not told.
    pub fn edit<T>(&self, action: &str, change: impl FnOnce(&mut Vec<Value>) -> T) -> T {
        change(self.state.lock().ec2.memory.edit(action))
    }

    /// The first interceptor that gives a fault decides. It also serves to answer actions that moto lacks.
    pub fn intercept(&self, interceptor: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().interceptors.push(Box::new(interceptor));
    }

    pub fn stop_intercepting(&self) {
        self.state.lock().interceptors.clear();
    }

    pub fn deny(&self, action: &'static str) {
        self.intercept(move |request| (request.action == action).then(|| Fault::Answer(Reply::denied(request))));
    }

    /// This share of all requests is throttled, fails, or is carried out and loses its answer.
    pub fn inject_faults(&self, share: f64, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        self.intercept(move |request| {
            (random.f64() < share).then(|| match random.u8(..3) {
                0 => Fault::Answer(Reply::throttled(request)),
                1 => Fault::Answer(Reply::error(500, "InternalError", "An internal error has occurred.")),
                _ => Fault::LoseAnswer,
            })
        });
    }

    /// `shortage` gets instance type, zone and market (`spot`, `on-demand`...), and gives the code of an error.
    pub fn set_shortage(&self, shortage: impl Fn(&str, &str, &str) -> Option<&'static str> + Send + 'static) {
        self.state.lock().ec2.shortage = Some(Box::new(shortage));
    }

    /// How long other calls do not know of a new instance.
    pub fn set_lag(&self, lag: Duration) {
        self.state.lock().ec2.lag = lag;
    }

    /// As a multiple of EC2's documented request rates.
    pub fn set_rate_factor(&self, factor: f64) {
        self.state.lock().rates.factor = factor;
    }

    /// As a multiple of the prices in [`TYPES`].
    pub fn set_price_factor(&self, factor: f64) {
        let state = &mut *self.state.lock();
        state.price_factor = factor;
        *state.ec2.memory.edit("DescribeSpotPriceHistory") = account::spot_prices(&state.ec2.region, factor);
    }

    /// From now on, every instance, template and profile is reported as very old.
    pub fn backdate(&self) {
        self.state.lock().backdated = true;
    }
}
