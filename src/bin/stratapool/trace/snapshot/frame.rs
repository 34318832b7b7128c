//! Says whose code a stack frame is, and what a tag would call it.

/// Longer names lose their far end, which bounds the work that one frame can cause.
const MAX_PATH_BYTES: usize = 1024;
const MAX_SYMBOL_BYTES: usize = 512;
const MAX_NAME_BYTES: usize = 96;

/// They allocate only on behalf of their callers, as PyTorch does.
const HELPERS: [&str; 5] = ["torch", "functorch", "triton", "einops", "opt_einsum"];
/// These tell PyTorch's own tree, wherever it is, from a user's folder that is called `torch`.
const TORCH_PARTS: [&str; 16] = [
    "amp",
    "ao",
    "autograd",
    "cuda",
    "distributed",
    "distributions",
    "export",
    "functional.py",
    "fx",
    "jit",
    "nn",
    "optim",
    "overrides.py",
    "serialization.py",
    "storage.py",
    "utils",
];

/// How much a frame tells the user, the least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// A C++ operator, such as `aten::mm`.
    Operator,
    /// Autograd's engine, which adds up gradients between its nodes.
    Engine,
    /// Python code of PyTorch's, of a helper's or of the standard library.
    Library,
    /// A step of the backward pass. That has threads of its own, with no Python beneath them.
    Node,
    /// Any other Python code: the user's, or a model's.
    Program,
}

/// `None` for a frame that says nothing, as most C++ frames do.
pub fn describe(path: &str, line: u64, name: &str) -> Option<(Role, String)> {
    let (path, name) = (tail(path, MAX_PATH_BYTES), head(name, MAX_SYMBOL_BYTES));
    let (path, line, name) = match path {
        "none" => from_profiler(name)?,
        _ => (path, line, name),
    };
    let parts: Vec<&str> = path.split(['/', '\\']).collect();
    let (&file, folders) = parts.split_last()?;
    if !is_python(folders, file, line, name) {
        return native(name);
    }
    let role = if is_library(&parts) { Role::Library } else { Role::Program };
    let file = match (folders.last(), file) {
        (Some(package), "__init__.py" | "__main__.py") => &format!("{package}/{file}"),
        _ => file,
    };
    let (file, name) = (tail(file, MAX_NAME_BYTES), head(name, MAX_NAME_BYTES));
    Some((role, format!("{file}:{line} {name}")))
}

/// The profiler puts a whole frame in the name, as `model.py(12): forward`.
fn from_profiler(name: &str) -> Option<(&str, u64, &str)> {
    let (place, name) = name.rsplit_once("): ")?;
    let (path, line) = place.rsplit_once('(')?;
    Some((path, line.parse().ok()?, name))
}

fn is_python(folders: &[&str], file: &str, line: u64, name: &str) -> bool {
    if file.ends_with(".py") || file.ends_with(".ipynb") {
        return true;
    }
    // `<stdin>`, or a script with no extension, which the C++ library's headers also lack.
    let is_script = file.starts_with('<') || !(file.is_empty() || file.contains(['.', '?']));
    is_script && line > 0 && !name.contains(['(', ':']) && !folders.contains(&"include")
}

fn is_library(parts: &[&str]) -> bool {
    let is_installed = |part: &str| matches!(part, "site-packages" | "dist-packages");
    if let Some(site) = parts.iter().rposition(|part| is_installed(part)) {
        return parts.get(site + 1).is_some_and(|package| HELPERS.contains(package));
    }
    let is_torch_part = |part: &str| part.starts_with('_') || TORCH_PARTS.contains(&part);
    let is_generated = |part: &&str| {
        ["torchinductor_", "<eval_with_key>", "<frozen "].iter().any(|it| part.starts_with(it))
    };
    parts.iter().any(is_generated)
        || parts.windows(2).any(|pair| match *pair {
            ["torch", part] => is_torch_part(part),
            // The standard library, on Unix and on Windows.
            ["lib" | "lib64", version] => version.starts_with("python3"),
            ["Lib", _] => true,
            _ => false,
        })
}

fn native(symbol: &str) -> Option<(Role, String)> {
    let function = symbol.split('(').next()?;
    if let Some(operator) = function.strip_prefix("at::_ops::") {
        let operator = head(operator.strip_suffix("::call")?, MAX_NAME_BYTES);
        return Some((Role::Operator, format!("aten::{operator}")));
    }
    let class = match function.strip_prefix("torch::autograd::")? {
        "Engine::evaluate_function" => return Some((Role::Engine, "backward".into())),
        method => method.strip_suffix("::apply")?,
    };
    // A C++ extension's node is `CppNode<its::Function>`, and a Python one is named by its frames.
    let node = head(class.rsplit([':', '<']).next()?.trim_end_matches('>'), MAX_NAME_BYTES);
    (node != "PyNode").then(|| (Role::Node, format!("backward {node}")))
}

fn head(text: &str, bytes: usize) -> &str {
    (0..=bytes).rev().find_map(|end| text.get(..end.min(text.len()))).unwrap_or_default()
}

fn tail(text: &str, bytes: usize) -> &str {
    (text.len().saturating_sub(bytes)..).find_map(|start| text.get(start..)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn python_is_the_programs_unless_it_only_serves_a_caller() {
        let role = |path| describe(path, 7, "f").map(|(role, _)| role);
        for path in [
            "/env/lib/python3.12/site-packages/transformers/models/llama/modeling_llama.py",
            "/env/lib/python3.12/site-packages/torchvision/models/resnet.py",
            "/env/lib/python3.12/site-packages/horovod/torch/utils/sync.py",
            "/home/ada/torch/train.py",
            "/home/ada/lib/model.py",
            r"C:\work\model.py",
            "/usr/local/bin/train",
            "<stdin>",
            "<ipython-input-3-5c1f>",
        ] {
            assert_eq!(role(path), Some(Role::Program), "{path}");
        }
        for path in [
            "/usr/lib/python3/dist-packages/torch/nn/functional.py",
            r"C:\env\Lib\site-packages\torch\_tensor.py",
            "/src/pytorch/torch/optim/adam.py",
            "torch/_ops.py",
            "/env/lib/python3.12/site-packages/einops/_backends.py",
            "/usr/lib64/python3.12/copy.py",
            r"C:\Python312\Lib\threading.py",
            "/tmp/torchinductor_ada/ab/cab3.py",
            "<eval_with_key>.4",
            "<frozen runpy>",
        ] {
            assert_eq!(role(path), Some(Role::Library), "{path}");
        }
        for path in ["", "??", "Python/ceval.c", "thread48.o", "/usr/include/c++/12/functional"] {
            assert_eq!(role(path), None, "{path}");
        }
    }

    #[test]
    fn a_frame_is_named_by_what_tells_it_from_others() {
        for (path, line, name, tag) in [
            (r"C:\work\model.py", 12, "forward", "model.py:12 forward"),
            ("/srv/net/__init__.py", 3, "<module>", "net/__init__.py:3 <module>"),
            ("none", 0, "work/model.py(12): forward", "model.py:12 forward"),
            ("??", 0, "at::_ops::mm::call(at::Tensor const&)", "aten::mm"),
            (
                "??",
                0,
                "torch::autograd::generated::MmBackward0::apply(T&&)",
                "backward MmBackward0",
            ),
            ("", 0, "torch::autograd::CppNode<ops::Roi>::apply(T&&)", "backward Roi"),
            ("engine.cpp", 9, "torch::autograd::Engine::evaluate_function(T&)", "backward"),
        ] {
            assert_eq!(describe(path, line, name).unwrap().1, tag);
        }
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        let long = "€".repeat(2000);
        let (_, tag) = describe(&format!("{long}x.py"), 1, &format!("x{long}")).unwrap();
        assert_eq!(tag, format!("{}x.py:1 x{}", "€".repeat(30), "€".repeat(31)));
    }
}
