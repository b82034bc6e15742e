//! The architectures that an EC2NodeClass has images for, while its status does not list them.
//!
//! A class that is read from a file has no status. The names of images and of their SSM parameters
//! nearly always say the architecture, so its selector stands in.

use joiner_model::{NodeClass, NodePool, SelectorTerm, keys};

/// Kubernetes' name of each architecture, and the ways in which images spell it.
const SPELLINGS: [(&str, &[&str]); 2] = [
    ("amd64", &["amd64", "x86_64", "x86-64"]),
    ("arm64", &["arm64", "aarch64"]),
];

/// Returns the one architecture that the class's selector names in every term, if its images are
/// not known otherwise.
pub(crate) fn only_named(class: &NodeClass) -> Option<&'static str> {
    let mut named = unresolved_terms(class).iter().map(named_by);
    let first = named.next()??;
    named.all(|other| other == Some(first)).then_some(first)
}

/// Returns a note if a plan may buy either architecture for the pool, and nothing shows that its
/// class has an image for both.
pub fn architecture_note(pool: &NodePool, class: &NodeClass) -> Option<String> {
    let template = &pool.template;
    let allows = |arch| {
        let mut rules = template.requirements.iter();
        rules.all(|rule| rule.key != keys::ARCH || rule.accepts(Some(arch)))
    };
    let is_open = !template.labels.contains_key(keys::ARCH)
        && SPELLINGS.iter().all(|(arch, _)| allows(*arch));
    let named: Vec<_> = unresolved_terms(class).iter().map(named_by).collect();
    let has_both = SPELLINGS
        .iter()
        .all(|(arch, _)| named.contains(&Some(*arch)));
    let is_unknown = named.contains(&None) && !has_both && !class.family().is_windows();
    (is_open && is_unknown).then(|| {
        format!(
            "EC2NodeClass {} is taken to have images for both amd64 and arm64; if it has not, \
             require {} in NodePool {}",
            class.name,
            keys::ARCH,
            pool.name
        )
    })
}

/// An alias has an image for each architecture that its family runs on.
fn unresolved_terms(class: &NodeClass) -> &[SelectorTerm] {
    if class.status.amis.is_empty() && class.alias().is_none() {
        &class.spec.ami_selector_terms
    } else {
        &[]
    }
}

fn named_by(term: &SelectorTerm) -> Option<&'static str> {
    let texts = term
        .name
        .iter()
        .chain(&term.ssm_parameter)
        .chain(term.tags.values());
    let texts: Vec<_> = texts.map(|text| text.to_lowercase()).collect();
    let is_written = |spelling: &&str| texts.iter().any(|text| text.contains(spelling));
    let mut named = SPELLINGS
        .iter()
        .filter(|(_, spellings)| spellings.iter().any(is_written));
    let (first, _) = named.next()?;
    named.next().is_none().then_some(*first)
}
