//! What a reader must know before trusting the prices in a catalogue.

use serde::{Deserialize, Serialize};

use crate::cloud::CloudError;

/// One way in which a catalogue is incomplete or its prices are not the real ones.
///
/// Catalogue files and JSON output hold only its sentence, so two caveats are equal if their
/// sentences are.
#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Caveat {
    /// The built-in catalogue has one region's Linux on-demand prices, and uses them for
    /// everything.
    #[error(
        "prices are {price_region}'s Linux on-demand prices of {price_date}; \
         they stand in for spot and Windows prices{}",
        other_region.as_ref().map_or(String::new(), |region| format!(", and for those of {region}"))
    )]
    BuiltInPrices {
        price_region: String,
        price_date: String,
        other_region: Option<String>,
    },
    /// The built-in catalogue leaves out this many of the region's instance types.
    #[error(
        "{0} types have no built-in price and are not offered; `joiner catalog --unpriced` lists \
         them"
    )]
    NoBuiltInPrice(usize),
    #[error("the catalogue has no Windows prices; Linux prices stand in for them")]
    NoWindowsPrices,
    #[error("prices are in CNY, not USD")]
    PricesInYuan,
    #[error("on-demand prices are built in or from an earlier lookup: {0}")]
    OnDemandLookupFailed(CloudError),
    #[error("spot prices are on-demand prices or from an earlier lookup: {0}")]
    SpotLookupFailed(CloudError),
    /// EC2 offers these instance types, but no price is known for them.
    #[error("not offered, for want of a price: {}", .0.join(", "))]
    UnpricedTypes(Vec<String>),
    /// A sentence that was read from a catalogue file.
    #[error("{0}")]
    FromFile(String),
}

impl Caveat {
    /// Names the variant without its details, so that a log can report each kind of caveat once.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::BuiltInPrices { .. } => "built-in-prices",
            Self::NoBuiltInPrice(_) => "no-built-in-price",
            Self::NoWindowsPrices => "no-windows-prices",
            Self::PricesInYuan => "prices-in-yuan",
            Self::OnDemandLookupFailed(_) => "on-demand-lookup-failed",
            Self::SpotLookupFailed(_) => "spot-lookup-failed",
            Self::UnpricedTypes(_) => "unpriced-types",
            Self::FromFile(_) => "from-file",
        }
    }

    /// Whether it tells the reader that Windows prices are not the real ones.
    pub fn covers_windows_prices(&self) -> bool {
        match self {
            Self::BuiltInPrices { .. } | Self::NoWindowsPrices => true,
            // A file holds free text, which its owner may have written.
            Self::FromFile(sentence) => sentence.contains("Windows"),
            Self::NoBuiltInPrice(_)
            | Self::PricesInYuan
            | Self::OnDemandLookupFailed(_)
            | Self::SpotLookupFailed(_)
            | Self::UnpricedTypes(_) => false,
        }
    }
}

impl PartialEq for Caveat {
    fn eq(&self, other: &Self) -> bool {
        String::from(self.clone()) == String::from(other.clone())
    }
}

impl From<String> for Caveat {
    fn from(sentence: String) -> Self {
        Self::FromFile(sentence)
    }
}

impl From<Caveat> for String {
    fn from(caveat: Caveat) -> Self {
        caveat.to_string()
    }
}
