//! Cuts an answer to a size that a model can read, and says what was cut.

use crate::timeline::sites::is_library;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const MOST_BYTES: usize = 64 << 10;
const MOST_ITEMS: usize = 256;
const TEXT_BYTES: usize = 1_000;

/// `limits` gives the most items for lists of certain names. `truncated` then gives, for each name
/// that was cut, how many were kept and the longest such list's length.
pub(super) fn bounded(mut answer: Value, limits: &[(&str, usize)]) -> Value {
    let (mut cuts, mut most) = (BTreeMap::new(), MOST_ITEMS);
    loop {
        let limit = |name: &str| {
            limits.iter().find(|limit| limit.0 == name).map_or(most, |limit| limit.1.min(most))
        };
        cut(&mut answer, "", &limit, &mut cuts);
        if most == 1 || answer.to_string().len() <= MOST_BYTES {
            break;
        }
        most = most * 2 / 3;
    }
    let cuts = cuts.into_iter().map(|(name, (kept, of))| (name, json!({ "kept": kept, "of": of })));
    if cuts.len() > 0 {
        answer["truncated"] = cuts.collect();
    }
    answer
}

fn cut(
    value: &mut Value,
    name: &str,
    limit: &dyn Fn(&str) -> usize,
    cuts: &mut BTreeMap<String, (usize, usize)>,
) {
    match value {
        Value::String(text) if text.len() > TEXT_BYTES => {
            text.replace_range(text.floor_char_boundary(TEXT_BYTES - '…'.len_utf8()).., "…");
        }
        Value::Array(items) => {
            // A list with no name is a pair or the like, and means nothing in part.
            if !name.is_empty() && items.len() > limit(name) {
                let noted = cuts.entry(name.to_owned()).or_default();
                *noted = (limit(name), noted.1.max(items.len()));
                items.truncate(limit(name));
            }
            items.iter_mut().for_each(|item| cut(item, "", limit, cuts));
        }
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(name, field)| cut(field, name, limit, cuts));
        }
        _ => {}
    }
}

/// Leaves of each stack the line to blame and its callers in the user's code.
pub(super) fn shorten_stacks(value: &mut Value) {
    let blamed = value.get("blamed").and_then(Value::as_u64);
    if let Some((blamed, Value::Array(stack))) = blamed.zip(value.get_mut("stack")) {
        let is_own = |frame: &Value| !frame["file"].as_str().is_some_and(is_library);
        let from_blamed = std::mem::take(stack).into_iter().skip(blamed as usize).enumerate();
        stack.extend(from_blamed.filter(|(i, f)| *i == 0 || is_own(f)).map(|(_, frame)| frame));
        value["blamed"] = 0.into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(shorten_stacks),
        Value::Object(fields) => fields.values_mut().for_each(shorten_stacks),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_answer_is_cut_and_says_so() {
        let row = json!({ "name": "é".repeat(4000), "blocks": vec![1; 50] });
        let answer = bounded(json!({ "rows": vec![row; 1000] }), &[("blocks", 3)]);
        assert!(answer.to_string().len() <= MOST_BYTES + 200);
        assert_eq!(answer["truncated"]["blocks"], json!({ "kept": 3, "of": 50 }));
        assert_eq!(answer["truncated"]["rows"]["of"], 1000);
        assert_eq!(answer["truncated"]["rows"]["kept"], answer["rows"].as_array().unwrap().len());
    }

    #[test]
    fn a_short_stack_begins_at_the_line_to_blame() {
        let files = ["site-packages/a.py", "model.py", "site-packages/b.py", "train.py"];
        let mut site = json!([{ "blamed": 1, "stack": files.map(|file| json!({ "file": file })) }]);
        shorten_stacks(&mut site);
        let stack = json!([{ "file": "model.py" }, { "file": "train.py" }]);
        assert_eq!(site, json!([{ "blamed": 0, "stack": stack }]));
    }
}
