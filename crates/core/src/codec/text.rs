//! Macros for the types that are written as text.

/// Serde through `FromStr` and `Display`, or through the given method for a secret.
#[macro_export]
macro_rules! serde_as_text {
    ($type:ty) => {
        $crate::serde_as_text!($type, to_string);
    };
    ($type:ty, $text:ident) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.$text())
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = <String as serde::Deserialize>::deserialize(input)?;
                text.parse()
                    .map_err(|problem: $crate::Problem| serde::de::Error::custom(problem.summary))
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Declares a string that only its `FromStr` can make.
macro_rules! checked_text {
    ($(#[$doc:meta])* $type:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }

        $crate::serde_as_text!($type);
    };
}
pub(crate) use checked_text;

/// Declares an enum whose variants are fixed words. After `else` comes what to say of any other
/// word, in place of a list of them all.
#[macro_export]
macro_rules! keywords {
    ($(#[$attribute:meta])* $type:ident { $($variants:tt)+ }) => {
        $crate::keywords!($(#[$attribute])* $type { $($variants)+ }
            else format!("is not one of {}", $crate::base::words::list($type::ALL)));
    };
    ($(#[$attribute:meta])* $type:ident {
        $($(#[$note:meta])* $variant:ident = $word:literal),+ $(,)?
    } else $complaint:expr) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type { $($(#[$note])* $variant),+ }

        impl $type {
            pub const ALL: [Self; [$($word),+].len()] = [$(Self::$variant),+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Problem;

            fn from_str(text: &str) -> Result<Self, $crate::Problem> {
                let found = Self::ALL.into_iter().find(|word| word.name() == text);
                found.ok_or_else(|| $crate::problem!(Usage, "{text:?} {}", $complaint))
            }
        }

        $crate::serde_as_text!($type);
    };
}
pub(crate) use keywords;
