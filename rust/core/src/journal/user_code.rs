//! Tells the user's own files from libraries, and gives each a path that means the same on another
//! machine.

use std::fs;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

/// Libraries even in a source checkout. An installed package that imports one of them is taken for
/// the user's.
const FRAMEWORKS: [&str; 8] = [
    "torch",
    "accelerate",
    "transformers",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "deepspeed",
    "torchmetrics",
];

/// Installed packages that build on torch but are not the user's, or are too large to be worth a
/// look.
const LIBRARIES: &str = "_pytest apex bitsandbytes coverage datasets diffusers einops fairscale \
    flash_attn functorch huggingface_hub ignite kernels lightning_utilities matplotlib mpmath \
    networkx numpy pandas peft pip ray safetensors scipy setuptools sklearn sympy tensorboard \
    tensordict timm torchao torchaudio torchdata torchgen torchrec torchvision transformer_engine \
    triton trl vllm wandb xformers";

/// Decides which files are the user's own.
pub struct UserCode {
    working_folder: PathBuf,
    standard_library: PathBuf,
    /// Installed packages known to be the user's.
    packages: FxHashSet<String>,
}

/// A file that some code came from.
pub struct Classified {
    /// Relative to the working folder, or for a library to the folder that holds its package.
    pub path: String,
    /// Set exactly for the user's files.
    pub source: Option<String>,
}

impl UserCode {
    /// `packages` are installed ones that the user has named as their own.
    pub fn new(working_folder: PathBuf, standard_library: PathBuf, packages: Vec<String>) -> Self {
        Self {
            working_folder,
            standard_library,
            packages: packages.into_iter().collect(),
        }
    }

    /// `file` is the name that a code object gives, here and below.
    pub fn full_path(&self, file: &str) -> PathBuf {
        self.working_folder.join(file)
    }

    /// Reads the file if it is the user's.
    pub fn classify(&mut self, file: &str) -> Classified {
        let full = self.full_path(file);
        let library = |path: &Path| Classified {
            path: path.to_string_lossy().into_owned(),
            source: None,
        };
        // Generated code can bring endless names.
        if file.starts_with("<eval_with_key>") || file.starts_with("<lambda>") {
            return library(Path::new("<generated>"));
        }
        if file.starts_with('<') || file.contains("torchinductor_") {
            return library(Path::new(full.file_name().unwrap_or_default()));
        }
        let site = full
            .ancestors()
            .find(|folder| folder.ends_with("site-packages") || folder.ends_with("dist-packages"));
        if let (None, Ok(inside)) = (site, full.strip_prefix(&self.standard_library)) {
            return library(inside);
        }
        let root = site.or_else(|| {
            full.ancestors()
                .skip(1)
                .find(|folder| !folder.join("__init__.py").exists())
        });
        let inside = root
            .and_then(|root| full.strip_prefix(root).ok())
            .unwrap_or(&full);
        let package = inside.iter().next().unwrap_or_default().to_string_lossy();
        let package = package.trim_end_matches(".py");
        let chosen = self.packages.contains(package);
        let installed_library =
            site.is_some() && LIBRARIES.split_whitespace().any(|name| name == package);
        if !chosen && (FRAMEWORKS.contains(&package) || package == "tracediff" || installed_library)
        {
            return library(inside);
        }
        let Ok(bytes) = fs::read(&full) else {
            return library(inside);
        };
        let source = String::from_utf8_lossy(&bytes).into_owned();
        if site.is_some() && !chosen {
            if !source.lines().any(imports_a_framework) {
                return library(inside);
            }
            self.packages.insert(package.to_owned());
        }
        let shown = if site.is_some() {
            inside
        } else {
            full.strip_prefix(&self.working_folder).unwrap_or(&full)
        };
        Classified {
            path: shown.to_string_lossy().into_owned(),
            source: Some(source),
        }
    }
}

/// Only imports at the top level count: libraries with optional torch support import it inside a
/// function or a `try`.
fn imports_a_framework(line: &str) -> bool {
    let module = line
        .strip_prefix("import ")
        .or_else(|| line.strip_prefix("from "));
    module
        .and_then(|rest| rest.split([' ', '.', ',']).next())
        .is_some_and(|name| FRAMEWORKS.contains(&name))
}
