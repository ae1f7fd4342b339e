//! Steps on the accounts of a control plane that does not run as root.

use kubetide_core::Problem;
use kubetide_core::step::AccountStep;
use kubetide_drivers::accounts;

pub async fn perform(step: &AccountStep) -> Result<(), Problem> {
    match step {
        AccountStep::Create { groups, users } => {
            for group in groups {
                accounts::add_group(group).await?;
            }
            for (user, further_group) in users {
                accounts::add_user(user, *further_group).await?;
            }
        }
        AccountStep::Give { paths, .. } => {
            paths.iter().try_for_each(|(path, owner)| accounts::give(path, *owner))?;
        }
        AccountStep::Delete { users, groups } => {
            for user in users {
                accounts::delete_user(user).await?;
            }
            // Some systems delete a user's own group with it.
            let left = accounts::observe()?.groups;
            for group in groups.iter().filter(|group| left.contains_key(**group)) {
                accounts::delete_group(group).await?;
            }
        }
    }
    Ok(())
}
