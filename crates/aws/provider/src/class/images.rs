//! Resolves `amiSelectorTerms` to AMIs, by alias or by the other kinds of term.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::types::{self as ec2, Filter};
use jiff::Timestamp;
use joiner_model::{Image, ImageFamily, NodeClass, Operator, Requirement, SelectorTerm, keys};

use super::{ResolveError, Resolved};
use crate::Aws;
use crate::error::{Result, optional};
use crate::tags::{filter, selector_filters};

const NO_IMAGE: &str = "AMINotFound";

/// The instances that an alias's image is built for, beside its architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum ImageVariant {
    Any,
    Standard,
    Nvidia,
    Neuron,
    Windows(&'static str),
}

impl ImageVariant {
    fn requirements(self) -> Vec<Requirement> {
        let count = |device, operator| {
            Requirement::new(
                &format!("{}{device}-count", keys::INSTANCE_PREFIX),
                operator,
                [""; 0],
            )
        };
        match self {
            Self::Any => Vec::new(),
            Self::Standard => vec![
                count("accelerator", Operator::DoesNotExist),
                count("gpu", Operator::DoesNotExist),
            ],
            Self::Nvidia => vec![count("gpu", Operator::Exists)],
            Self::Neuron => vec![count("accelerator", Operator::Exists)],
            Self::Windows(build) => {
                vec![
                    Requirement::equals(keys::OS, "windows"),
                    Requirement::equals(keys::WINDOWS_BUILD, build),
                ]
            }
        }
    }
}

impl Aws {
    pub(crate) async fn images(&self, class: &NodeClass) -> Resolved<Vec<Image>> {
        let terms = &class.spec.ami_selector_terms;
        let found = match class.alias() {
            Some((family, version)) => self.alias_images(family, version).await?,
            None => self
                .selected_images(terms)
                .await?
                .into_iter()
                .map(|image| (image, ImageVariant::Any))
                .collect(),
        };
        let images = best_of_each_kind(&found, Timestamp::now());
        if images.is_empty() {
            return Err(ResolveError::no_match(NO_IMAGE, "amiSelectorTerms", terms));
        }
        Ok(images)
    }

    async fn alias_images(
        &self,
        family: ImageFamily,
        version: &str,
    ) -> Resolved<Vec<(ec2::Image, ImageVariant)>> {
        let kubernetes = self.kubernetes_version().await?;
        let parameters = alias_parameters(family, version, &kubernetes);
        let mut by_id = BTreeMap::<_, Vec<_>>::new();
        for (path, variant) in &parameters {
            // The value is cached for a day, so that `latest` does not drift every node the minute
            // that it moves.
            match optional(self.alias_parameters.get(path, self.parameter(path)).await)? {
                Some(id) => by_id.entry(id).or_default().push((path, *variant)),
                None => self.alias_parameters.forget(path),
            }
        }
        if by_id.is_empty() {
            let path = parameters.first().map_or("", |(path, _)| path);
            let message = format!(
                "{family} has no image {version:?} for Kubernetes {kubernetes}: SSM has no {path}"
            );
            return Err(ResolveError::new(NO_IMAGE, message));
        }
        let images = self
            .describe_images(vec![filter("image-id", by_id.keys())], None)
            .await?;
        let mut found = Vec::new();
        for (id, uses) in &by_id {
            let image = images.iter().find(|image| image.image_id() == Some(id));
            for (path, variant) in uses {
                if image.is_none_or(|image| is_deprecated(image, Timestamp::now())) {
                    self.alias_parameters.forget(path);
                }
                found.extend(image.map(|image| (image.clone(), *variant)));
            }
        }
        Ok(found)
    }

    async fn selected_images(&self, terms: &[SelectorTerm]) -> Result<Vec<ec2::Image>> {
        let mut ids = Vec::new();
        let mut images = Vec::new();
        for term in terms {
            if let Some(id) = &term.id {
                ids.push(id.clone());
            } else if let Some(path) = &term.ssm_parameter {
                ids.extend(
                    optional(self.parameter(path).await)?.filter(|value| is_image_id(value)),
                );
            } else if term.name.is_some() || !term.tags.is_empty() {
                let mut filters = selector_filters(&term.tags);
                filters.extend(term.name.iter().map(|name| filter("name", [name])));
                // Anyone can publish an image under any name, so a name alone matches only trusted
                // owners.
                let trusted = term
                    .name
                    .as_ref()
                    .map(|_| vec!["self".to_owned(), "amazon".to_owned()]);
                images.extend(
                    self.describe_images(
                        filters,
                        term.owner.clone().map(|one| vec![one]).or(trusted),
                    )
                    .await?,
                );
            }
        }
        if !ids.is_empty() {
            images.extend(
                self.describe_images(vec![filter("image-id", ids)], None)
                    .await?,
            );
        }
        Ok(images)
    }

    async fn parameter(&self, path: &str) -> Result<String> {
        let output = self.session.send("ssm:GetParameter", || {
            self.session.ssm.get_parameter().name(path).send()
        });
        Ok(output
            .await?
            .parameter
            .and_then(|parameter| parameter.value)
            .unwrap_or_default())
    }

    pub(crate) async fn describe_images(
        &self,
        filters: Vec<Filter>,
        owners: Option<Vec<String>>,
    ) -> Result<Vec<ec2::Image>> {
        let request = (self
            .session
            .ec2
            .describe_images()
            .set_filters(Some(filters))
            .set_owners(owners))
        .filters(filter("state", ["available"]))
        .include_deprecated(true)
        .max_results(1000);
        let page = |token| request.clone().set_next_token(token).send();
        self.session
            .list("ec2:DescribeImages", page, |page| {
                (page.images, page.next_token)
            })
            .await
    }
}

/// Checks a parameter's value before it goes into a filter, which would read `*` as a wildcard.
fn is_image_id(value: &str) -> bool {
    value
        .strip_prefix("ami-")
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

fn is_deprecated(image: &ec2::Image, now: Timestamp) -> bool {
    image
        .deprecation_time()
        .and_then(|time| time.parse::<Timestamp>().ok())
        .is_some_and(|time| time <= now)
}

/// Keeps one image for each set of requirements: the newest that is not deprecated, or else the
/// newest. The result is sorted newest first.
fn best_of_each_kind(found: &[(ec2::Image, ImageVariant)], now: Timestamp) -> Vec<Image> {
    let dated = |(image, variant): &(ec2::Image, ImageVariant)| {
        let arch = crate::catalog::architecture(image.architecture()?.as_str())?;
        let mut requirements = variant.requirements();
        requirements.push(Requirement::equals(keys::ARCH, arch));
        requirements.sort();
        let created = image
            .creation_date()
            .and_then(|date| date.parse::<Timestamp>().ok());
        let id = image.image_id()?.to_owned();
        let name = image.name().unwrap_or_default().to_owned();
        Some((
            Reverse(created),
            Image {
                id,
                name,
                deprecated: is_deprecated(image, now),
                requirements,
            },
        ))
    };
    let mut images: Vec<_> = found.iter().filter_map(dated).collect();
    images.sort_by_cached_key(|(age, image)| {
        (
            image.deprecated,
            *age,
            Reverse(image.name.clone()),
            image.id.clone(),
        )
    });
    let mut seen = BTreeSet::new();
    images.retain(|(_, image)| seen.insert(image.requirements.clone()));
    images.sort_by_cached_key(|(age, image)| (*age, image.id.clone()));
    images.into_iter().map(|(_, image)| image).collect()
}

/// Returns the SSM parameters in which AWS publishes the images of an alias.
fn alias_parameters(
    family: ImageFamily,
    version: &str,
    kubernetes: &str,
) -> Vec<(String, ImageVariant)> {
    use ImageVariant::{Neuron, Nvidia, Standard};
    let eks = |folder: String, stem: String| match version {
        "latest" => format!("eks/optimized-ami/{kubernetes}/{folder}/recommended"),
        _ => format!(
            "eks/optimized-ami/{kubernetes}/{folder}/amazon-eks{stem}-{kubernetes}-{version}"
        ),
    };
    let paths: Vec<(String, ImageVariant)> = match (family, family.windows_build()) {
        (ImageFamily::Al2023, _) => [
            ("x86_64", "standard", Standard),
            ("x86_64", "nvidia", Nvidia),
            ("x86_64", "neuron", Neuron),
            ("arm64", "standard", Standard),
            ("arm64", "nvidia", Nvidia),
        ]
        .map(|(arch, name, variant)| {
            (
                eks(
                    format!("amazon-linux-2023/{arch}/{name}"),
                    format!("-node-al2023-{arch}-{name}"),
                ),
                variant,
            )
        })
        .into(),
        (ImageFamily::Al2, _) => [
            ("", Standard),
            ("-arm64", Standard),
            ("-gpu", Nvidia),
            ("-gpu", Neuron),
        ]
        .map(|(suffix, variant)| {
            (
                eks(format!("amazon-linux-2{suffix}"), format!("{suffix}-node")),
                variant,
            )
        })
        .into(),
        (ImageFamily::Bottlerocket, _) => [
            ("/x86_64", Standard),
            ("/x86_64", Neuron),
            ("/arm64", Standard),
            ("-nvidia/x86_64", Nvidia),
            ("-nvidia/arm64", Nvidia),
        ]
        .map(|(build, variant)| {
            (
                format!(
                    "bottlerocket/aws-k8s-{kubernetes}{build}/{}",
                    version.trim_start_matches('v')
                ),
                variant,
            )
        })
        .into(),
        (_, Some(build)) => {
            let year = family.as_str().trim_start_matches("Windows");
            let path = format!(
                "ami-windows-latest/Windows_Server-{year}-English-Core-EKS_Optimized-{kubernetes}"
            );
            vec![(path, ImageVariant::Windows(build))]
        }
        (_, None) => Vec::new(),
    };
    paths
        .into_iter()
        .map(|(path, variant)| (format!("/aws/service/{path}/image_id"), variant))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_name_the_published_parameters() {
        let path = |family, version, index: usize| {
            alias_parameters(family, version, "1.32")
                .swap_remove(index)
                .0
        };
        for (found, wanted) in [
            (
                path(ImageFamily::Al2023, "latest", 3),
                "eks/optimized-ami/1.32/amazon-linux-2023/arm64/standard/recommended",
            ),
            (
                path(ImageFamily::Al2023, "v20250101", 1),
                "eks/optimized-ami/1.32/amazon-linux-2023/x86_64/nvidia/\
                 amazon-eks-node-al2023-x86_64-nvidia-1.32-v20250101",
            ),
            (
                path(ImageFamily::Al2, "v20250101", 2),
                "eks/optimized-ami/1.32/amazon-linux-2-gpu/amazon-eks-gpu-node-1.32-v20250101",
            ),
            (
                path(ImageFamily::Bottlerocket, "v1.30.0", 4),
                "bottlerocket/aws-k8s-1.32-nvidia/arm64/1.30.0",
            ),
            (
                path(ImageFamily::Windows2022, "latest", 0),
                "ami-windows-latest/Windows_Server-2022-English-Core-EKS_Optimized-1.32",
            ),
        ] {
            assert_eq!(found, format!("/aws/service/{wanted}/image_id"));
        }
    }

    #[test]
    fn keeps_the_newest_image_of_each_kind_unless_it_is_deprecated() {
        let image = |id: &str, arch: &str, year: u32, deprecated: Option<&str>| {
            let image = ec2::Image::builder().image_id(id).architecture(arch.into());
            let image = image.creation_date(format!("{year}-01-01T00:00:00.000Z"));
            (
                image
                    .set_deprecation_time(deprecated.map(str::to_owned))
                    .build(),
                ImageVariant::Any,
            )
        };
        let found = [
            image("old", "x86_64", 2020, None),
            image("good", "x86_64", 2021, Some("2030-01-01T00:00:00.000Z")),
            image(
                "withdrawn",
                "x86_64",
                2022,
                Some("2023-01-01T00:00:00.000Z"),
            ),
            image("only-arm", "arm64", 2022, Some("2023-01-01T00:00:00.000Z")),
            image("mac", "arm64_mac", 2023, None),
        ];
        let best = best_of_each_kind(&found, "2025-01-01T00:00:00Z".parse().unwrap());
        let best: Vec<_> = best
            .iter()
            .map(|image| (image.id.as_str(), image.deprecated))
            .collect();
        assert_eq!(best, [("only-arm", true), ("good", false)]);
    }
}
