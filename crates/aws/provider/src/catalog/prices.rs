//! Looks up hourly on-demand and spot prices, for Linux and for Windows.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use aws_config::Region;
use aws_sdk_pricing::types::{Filter, FilterType};
use serde_json::Value;

use crate::Session;
use crate::error::{Result, invalid};
use crate::session::without_retries;

/// The on-demand prices by instance type.
pub(super) struct OnDemandPrices {
    pub linux: HashMap<String, f64>,
    pub windows: HashMap<String, f64>,
}

/// The spot prices by instance type, and then by zone.
#[derive(Default)]
pub(super) struct SpotPrices {
    pub linux: HashMap<String, HashMap<String, f64>>,
    pub windows: HashMap<String, HashMap<String, f64>>,
    pub zone_ids: BTreeMap<String, String>,
}

impl Session {
    pub(super) async fn on_demand_prices(&self, isolated_vpc: bool) -> Result<OnDemandPrices> {
        let region = if isolated_vpc {
            None
        } else {
            price_list_region(&self.region)
        };
        let Some(region) = region else {
            return Err(invalid(
                "NoPriceList",
                "the Price List API cannot be reached from here",
            ));
        };
        let config = without_retries(&self.config)
            .into_builder()
            .region(Region::new(region))
            .build();
        let client = aws_sdk_pricing::Client::new(&config);
        let (linux, windows) = tokio::try_join!(
            self.products(&client, "Linux"),
            self.products(&client, "Windows")
        )?;
        if linux.is_empty() {
            return Err(invalid(
                "NoPrices",
                format!("the price list has nothing for {}", self.region),
            ));
        }
        Ok(OnDemandPrices { linux, windows })
    }

    async fn products(
        &self,
        client: &aws_sdk_pricing::Client,
        system: &str,
    ) -> Result<HashMap<String, f64>> {
        let terms = [
            ("regionCode", self.region.as_str()),
            ("operatingSystem", system),
            ("tenancy", "Shared"),
            ("preInstalledSw", "NA"),
            // For Windows, this is the price that includes the licence.
            ("licenseModel", "No License required"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
        ];
        let term = |(field, value)| {
            Filter::builder()
                .r#type(FilterType::TermMatch)
                .field(field)
                .value(value)
                .build()
                .ok()
        };
        let filters = terms.into_iter().filter_map(term).collect();
        let request = client
            .get_products()
            .service_code("AmazonEC2")
            .set_filters(Some(filters))
            .max_results(100);
        let page = |token| request.clone().set_next_token(token).send();
        let read = |page: aws_sdk_pricing::operation::get_products::GetProductsOutput| {
            (
                Some(
                    page.price_list()
                        .iter()
                        .filter_map(|product| read_product(product))
                        .collect(),
                ),
                page.next_token,
            )
        };
        let mut prices = HashMap::new();
        for (name, price) in self.list("pricing:GetProducts", page, read).await? {
            // Windows has a second, lower entry that leaves the licence out.
            prices
                .entry(name)
                .and_modify(|known| *known = price.max(*known))
                .or_insert(price);
        }
        Ok(prices)
    }

    pub(super) async fn spot_prices(&self) -> Result<SpotPrices> {
        let products = [
            "Linux/UNIX",
            "Linux/UNIX (Amazon VPC)",
            "Windows",
            "Windows (Amazon VPC)",
        ]
        .map(str::to_owned);
        let request = (self
            .ec2
            .describe_spot_price_history()
            .set_product_descriptions(Some(products.into())))
        .start_time(SystemTime::now().into())
        .max_results(1000);
        let page = |token| request.clone().set_next_token(token).send();
        let action = "ec2:DescribeSpotPriceHistory";
        let mut history = self
            .list(action, page, |page| {
                (page.spot_price_history, page.next_token)
            })
            .await?;
        if history.is_empty() {
            return Err(invalid(
                "NoPrices",
                format!("EC2 lists no spot price in {}", self.region),
            ));
        }
        history.sort_by_key(|entry| entry.timestamp);
        let mut prices = SpotPrices::default();
        for entry in history {
            let price = entry.spot_price().and_then(read_price);
            let (Some(name), Some(zone), Some(price)) =
                (entry.instance_type, entry.availability_zone, price)
            else {
                continue;
            };
            prices
                .zone_ids
                .extend(entry.availability_zone_id.map(|id| (zone.clone(), id)));
            let is_windows = entry
                .product_description
                .is_some_and(|product| product.as_str().starts_with("Windows"));
            let by_type = if is_windows {
                &mut prices.windows
            } else {
                &mut prices.linux
            };
            by_type
                .entry(name.as_str().to_owned())
                .or_default()
                .insert(zone, price);
        }
        Ok(prices)
    }
}

/// The Price List API runs in a few regions only, and not in GovCloud or the isolated partitions.
fn price_list_region(region: &str) -> Option<&'static str> {
    match region.split('-').collect::<Vec<_>>()[..] {
        [_, "gov", ..] | ["eusc", ..] => None,
        [_, second, ..] if second.starts_with("iso") => None,
        ["cn", ..] => Some("cn-northwest-1"),
        ["eu", ..] => Some("eu-central-1"),
        ["ap", ..] => Some("ap-south-1"),
        _ => Some("us-east-1"),
    }
}

fn read_product(json: &str) -> Option<(String, f64)> {
    let product: Value = serde_json::from_str(json).ok()?;
    let terms = product["terms"]["OnDemand"].as_object()?.values();
    let dimensions = terms
        .filter_map(|term| term["priceDimensions"].as_object())
        .flat_map(|all| all.values());
    let amounts = dimensions
        .filter_map(|dimension| dimension["pricePerUnit"].as_object())
        .flat_map(|all| all.values());
    let price = amounts.filter_map(Value::as_str).find_map(read_price)?;
    Some((
        product["product"]["attributes"]["instanceType"]
            .as_str()?
            .to_owned(),
        price,
    ))
}

/// Refuses a zero. The price list has zeros for what is not on sale, and a zero would win every
/// plan.
fn read_price(text: &str) -> Option<f64> {
    text.parse()
        .ok()
        .filter(|price: &f64| price.is_finite() && *price > 0.0)
}
