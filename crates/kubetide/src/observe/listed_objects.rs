//! Finding objects of any kind in the cluster.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use kubetide_core::fleet::objects::Manifest;
use kubetide_core::kube::percent_encode;
use kubetide_drivers::api::{Api, ApiError};

/// The kinds that API discovery has reported: by version and kind, their name in URLs and whether
/// they are namespaced.
pub struct Catalog<'a> {
    api: &'a Api,
    kinds: RefCell<BTreeMap<(String, String), (String, bool)>>,
}

impl<'a> Catalog<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self { api, kinds: RefCell::default() }
    }

    /// `None` while the server does not have its kind.
    pub async fn path_of(&self, object: &Manifest) -> Result<Option<String>, ApiError> {
        let key = (object.api_version().to_owned(), object.kind().to_owned());
        let root = match key.0.split_once('/') {
            Some((group, version)) => {
                format!("/apis/{}/{}", percent_encode(group), percent_encode(version))
            }
            None => format!("/api/{}", percent_encode(&key.0)),
        };
        if !self.kinds.borrow().contains_key(&key) {
            let list = self.api.get_at(&root).await?.unwrap_or_default();
            let resources = list["resources"].as_array().into_iter().flatten();
            self.kinds.borrow_mut().extend(resources.filter_map(|resource| {
                let name = resource["name"].as_str().filter(|name| !name.contains('/'))?;
                let key = (key.0.clone(), resource["kind"].as_str()?.to_owned());
                Some((key, (percent_encode(name), resource["namespaced"] == true)))
            }));
        }
        Ok(self.kinds.borrow().get(&key).map(|(resource, is_namespaced)| {
            let (namespace, name) =
                (percent_encode(object.namespace()), percent_encode(object.name()));
            match is_namespaced {
                true => format!("{root}/namespaces/{namespace}/{resource}/{name}"),
                false => format!("{root}/{resource}/{name}"),
            }
        }))
    }
}

/// The indices of the objects that the cluster lacks, or has in another form.
pub async fn due(api: &Api, objects: &[Manifest]) -> Result<BTreeSet<usize>, ApiError> {
    const PARALLEL: usize = 8;
    let catalog = Catalog::new(api);
    let check = async |(index, object): (usize, &Manifest)| {
        let Some(path) = catalog.path_of(object).await? else { return Ok(Some(index)) };
        let live = api.get_at(&path).await?;
        Ok(live.is_none_or(|live| !object.is_met_by(&live)).then_some(index))
    };
    let checks = stream::iter(objects.iter().enumerate()).map(check).buffered(PARALLEL);
    Ok(checks.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}
