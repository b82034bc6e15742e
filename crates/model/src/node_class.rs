//! EC2NodeClasses.

#[derive(Debug, Clone, Default, PartialEq)]
pub struct NodeClass {
    pub name: String,
}
