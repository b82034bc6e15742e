//! The `kubernetes` filter.
//!
//! The filter knows a pod only by the tag. It cuts as many characters off the tag as
//! `Kube_Tag_Prefix` has, whatever they are, and applies an expression to the rest. Where that goes
//! wrong, Fluent Bit never sees the pod's annotations, so a route must not act on them either.

use serde_json::{Value, json};

use crate::accessor::top;
use crate::branch::{Branch, OptOut};
use crate::document::{Property, Section};
use crate::expression::Expression;
use crate::finding::{Result, Severity};
use crate::flow::Context;

pub(crate) const SAMPLE_FILE: &str =
    "web-0_shop_app-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef.log";
/// The fields that the filter takes from the tag, with the agent's placeholder for each and its
/// value in [`SAMPLE_FILE`].
pub(crate) const FROM_TAG: [(&str, &str, &str); 4] = [
    ("pod_name", "{pod}", "web-0"),
    ("namespace_name", "{namespace}", "shop"),
    ("container_name", "{container}", "app"),
    (
        "docker_id",
        "{container_id}",
        "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
    ),
];
/// The name of a container's link, in which a pod's name is any DNS name.
const LINK: &str = concat!(
    r"(?<pod_name>[a-z0-9]+(?:(?:-+|\.)[a-z0-9]+)*)_(?<namespace_name>[^_]+)_",
    r"(?<container_name>.+)-(?<docker_id>[a-z0-9]{64})\.log$",
);
const DEFAULT_PREFIX: &str = "kube.var.log.containers.";

/// The keys that say how the filter reaches and caches pods.
const TUNING: &str = "kube_url kube_ca_* kube_token_* kube_meta_cache_ttl \
    kube_meta_namespace_cache_ttl buffer_size dns_* cache_use_docker_id use_kubelet kubelet_* \
    use_pod_association aws_use_pod_association aws_pod_* set_platform";
const UNSUPPORTED: &str = "use_journal dummy_meta owner_references namespace_labels \
    namespace_annotations namespace_metadata_only";

/// What the filter makes of a branch's tags.
enum Reading {
    /// It finds no pod's name there, and leaves the records alone.
    Nothing,
    Right,
    /// It takes this text for the start of the pod's name.
    Lengthened(String),
    /// It finds a name that is wrong in some other way.
    Wrong,
}

pub(super) fn steps(
    filter: &Section,
    branch: &mut Branch,
    context: &mut Context,
) -> Result<Vec<Value>> {
    filter.allow_only(&[
        "kube_tag_prefix regex_parser use_tag_for_meta labels annotations",
        "merge_log merge_log_key merge_log_trim merge_parser keep_log",
        "k8s-logging.parser k8s-logging.exclude",
        TUNING,
        UNSUPPORTED,
        super::MATCH,
    ])?;
    filter.require_off(UNSUPPORTED)?;
    let prefix = filter.get("kube_tag_prefix");
    let line = prefix.map_or(filter.head(), |it| &it.line);
    let reading = read_tag(filter, branch, context)?;
    let is_offline = filter.flag("use_tag_for_meta", false)?;
    let finds_pod = matches!(reading, Reading::Right) && !is_offline;
    if !matches!(reading, Reading::Right) && branch.reads_containers() {
        let message = "Kube_Tag_Prefix does not fit some tags that this filter takes, so it finds \
                       no pod for them; their routes likewise add no labels and ignore annotations";
        context.findings.push(line.finding(Severity::Note, message));
    }
    // The kubelet answers with all its pods, so the filter goes on with what the tag says. The API
    // server answers that there is no such pod, and the filter then adds nothing.
    let trusts_tag = is_offline || filter.flag("use_kubelet", false)?;
    let metadata = match reading {
        Reading::Nothing => return Ok(Vec::new()),
        Reading::Right if finds_pod => vec![json!({"add_kubernetes": {
            "labels": filter.flag("labels", true)?,
            "annotations": filter.flag("annotations", true)?,
        }})],
        _ if !trusts_tag => Vec::new(),
        Reading::Right => from_tag(""),
        Reading::Lengthened(start) => from_tag(&start),
        Reading::Wrong => return Err(line.blocker("this prefix cuts into the names of pods")),
    };
    // For a record that names no stream, the filter needs both streams to have opted out, and never
    // uses the pod's parser.
    if finds_pod && filter.flag("k8s-logging.exclude", false)? {
        branch.opt_out = branch.opt_out.max(match branch.has_stream {
            true => OptOut::ByStream,
            false => OptOut::ByContainer,
        });
    }
    let merge = merge(filter, finds_pod && branch.has_stream, context)?;
    Ok(merge.into_iter().chain(metadata).collect())
}

fn read_tag(filter: &Section, branch: &Branch, context: &Context) -> Result<Reading> {
    let custom = filter.get("regex_parser");
    let unclear = || {
        filter.head().blocker(
            "the agent finds pods only for the links in /var/log/containers, and only where their \
             tags plainly name them",
        )
    };
    let Some(tag) = branch.tag.sample() else {
        let has_no_pods = !branch.reads_containers() && custom.is_none();
        return has_no_pods.then_some(Reading::Nothing).ok_or_else(unclear);
    };
    let expression = match custom {
        Some(name) => match context.parsers.section(name.text()?) {
            Some(parser) => Expression::of(parser.required("regex")?)?,
            None => return Err(name.line.blocker("this parser is in no mounted ConfigMap")),
        },
        None => Expression::new(LINK.to_owned(), filter.head())?,
    };
    let prefix = filter.text("kube_tag_prefix")?.unwrap_or(DEFAULT_PREFIX);
    let rest = tag.get(prefix.len()..).unwrap_or_default();
    let Some(pod) = expression.group("pod_name", rest) else {
        // A prefix that ends inside the sample's name would leave something of a longer name.
        let is_cut = !rest.is_empty() && tag.ends_with(SAMPLE_FILE) && custom.is_none();
        return Ok(match is_cut {
            true => Reading::Wrong,
            false => Reading::Nothing,
        });
    };
    let [(.., sample_pod), others @ ..] = FROM_TAG;
    let is_right =
        |(key, _, sample): &(&str, &str, &str)| expression.group(key, rest) == Some(*sample);
    match pod.strip_suffix(sample_pod) {
        _ if !branch.reads_containers() => Err(unclear()),
        Some("") if others.iter().all(is_right) => Ok(Reading::Right),
        Some("") => Err(unclear()),
        Some(start) if others.iter().all(is_right) => Ok(Reading::Lengthened(start.to_owned())),
        _ => Ok(Reading::Wrong),
    }
}

/// Returns the steps that set `kubernetes` to what the tag alone says.
fn from_tag(before_pod: &str) -> Vec<Value> {
    let mut fields = json!({});
    for (key, placeholder, _) in FROM_TAG {
        let start = if key == "pod_name" { before_pod } else { "" };
        fields[format!("kubernetes.{key}")] = (Property::to_template(start) + placeholder).into();
    }
    vec![json!({"remove": ["kubernetes"]}), json!({"set": fields})]
}

fn merge(filter: &Section, pods_may_choose: bool, context: &mut Context) -> Result<Option<Value>> {
    if !filter.flag("merge_log", false)? {
        return Ok(None);
    }
    let mut parse = json!({
        "keep_field": filter.flag("keep_log", true)?,
        "trim": filter.flag("merge_log_trim", true)?,
    });
    if let Some(key) = filter.text("merge_log_key")? {
        parse["into"] = top(key).into();
    }
    if let Some(property) = filter.get("merge_parser")
        && let Some(name) = context.parsers.carry(property)?
    {
        parse["parsers"] = json!([name]);
    }
    if let Some(switch) = filter.get("k8s-logging.parser")
        && switch.flag()?
        && pods_may_choose
    {
        let names = context.parsers.carry_all(switch, &mut context.findings);
        parse["annotation_parsers"] = names.into();
    }
    Ok(Some(json!({"parse": parse})))
}
