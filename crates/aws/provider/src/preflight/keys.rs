//! Reads the KMS keys of an EC2NodeClass's volumes, for the preflight checks.

use std::collections::BTreeSet;

use aws_sdk_kms::types::{KeyManagerType, KeySpec};
use futures::future::join_all;
use joiner_diagnose_preflight::{Fact, KmsKey, KmsKeyDetails};
use joiner_model::NodeClass;

use super::gap;
use crate::Aws;
use crate::error::{Result, optional};
use crate::session::without_retries;

/// AWS creates this key when it is first used, and anyone in the account may use it.
const AWS_KEY: &str = "alias/aws/ebs";

impl Aws {
    pub(super) async fn keys(&self, class: &NodeClass) -> Fact<Vec<KmsKey>> {
        let volumes: Vec<_> = class
            .disks()
            .into_iter()
            .filter_map(|disk| disk.ebs)
            .collect();
        let mut ids: BTreeSet<_> = volumes
            .iter()
            .filter_map(|ebs| ebs.kms_key_id.clone())
            .collect();
        let keyless: Vec<_> = volumes
            .iter()
            .filter(|ebs| ebs.kms_key_id.is_none())
            .collect();
        let mut unknown = None;
        if volumes.is_empty() || !keyless.is_empty() {
            match self
                .default_key(keyless.iter().any(|ebs| ebs.encrypted == Some(true)))
                .await
            {
                Ok(id) => ids.extend(id),
                Err(error) => {
                    unknown = Some(KmsKey {
                        id: "the account's default".to_owned(),
                        found: Err(gap(error)),
                    })
                }
            }
        }
        ids.retain(|id| !id.ends_with(AWS_KEY));
        let key = |id: String| async {
            KmsKey {
                found: self.key(&id).await.map_err(gap),
                id,
            }
        };
        Ok(join_all(ids.into_iter().map(key))
            .await
            .into_iter()
            .chain(unknown)
            .collect())
    }

    async fn default_key(&self, is_asked_for: bool) -> Result<Option<String>> {
        let session = &self.session;
        let ec2 = &self.session.ec2;
        let forced = session.send("ec2:GetEbsEncryptionByDefault", || {
            ec2.get_ebs_encryption_by_default().send()
        });
        if !is_asked_for && forced.await?.ebs_encryption_by_default != Some(true) {
            return Ok(None);
        }
        Ok(session
            .send("ec2:GetEbsDefaultKmsKeyId", || {
                ec2.get_ebs_default_kms_key_id().send()
            })
            .await?
            .kms_key_id)
    }

    async fn key(&self, id: &str) -> Result<Option<KmsKeyDetails>> {
        let session = &self.session;
        let kms = aws_sdk_kms::Client::new(&without_retries(&self.session.config));
        let found = optional(
            session
                .send("kms:DescribeKey", || kms.describe_key().key_id(id).send())
                .await,
        )?;
        let Some(key) = found.and_then(|found| found.key_metadata) else {
            return Ok(None);
        };
        let arn = key.arn.unwrap_or(key.key_id);
        let policy = session.send("kms:GetKeyPolicy", || {
            kms.get_key_policy()
                .key_id(&arn)
                .policy_name("default")
                .send()
        });
        let policy = policy.await.map(|found| {
            serde_json::from_str(found.policy().unwrap_or_default()).unwrap_or_default()
        });
        Ok(Some(KmsKeyDetails {
            state: key
                .key_state
                .map(|state| state.to_string())
                .unwrap_or_default(),
            symmetric: key
                .key_spec
                .is_none_or(|spec| spec == KeySpec::SymmetricDefault),
            managed_by_aws: key.key_manager == Some(KeyManagerType::Aws),
            policy: policy.map_err(gap),
            arn,
        }))
    }
}
