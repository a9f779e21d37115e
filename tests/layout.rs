//! The rules of the source tree: no files import each other in a circle, and the planners do no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;

type Name = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path that it imports or spells out, as written.
    uses: Vec<Name>,
    /// Each name that it only passes on, with its path as written.
    reexports: BTreeMap<String, Name>,
}

fn leaves(tree: &syn::UseTree, prefix: &Name) -> Vec<Name> {
    let with = |name: &syn::Ident| [&prefix[..], &[name.to_string()]].concat();
    match tree {
        syn::UseTree::Path(path) => leaves(&path.tree, &with(&path.ident)),
        syn::UseTree::Name(name) => vec![with(&name.ident)],
        syn::UseTree::Rename(rename) => vec![with(&rename.ident)],
        syn::UseTree::Glob(_) => vec![prefix.clone()],
        syn::UseTree::Group(group) => group.items.iter().flat_map(|tree| leaves(tree, prefix)).collect(),
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        for path in leaves(&item.tree, &Vec::new()) {
            match item.vis {
                syn::Visibility::Inherited => self.uses.push(path),
                _ => drop(self.reexports.insert(path.last().unwrap().clone(), path)),
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.uses.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    /// Inline modules are tests, or lists of re-exports.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn read(path: &Path, name: Name, modules: &mut BTreeMap<Name, Module>) {
    if path.is_file() {
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap());
        return drop(modules.insert(name, module));
    }
    for entry in path.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        match entry.file_stem().unwrap().to_str().unwrap() {
            "main" | "tests" => {}
            _ if entry.is_file() && entry.extension().unwrap() != "rs" => {}
            "mod" | "lib" => read(&entry, name.clone(), modules),
            stem => read(&entry, [&name[..], &[stem.into()]].concat(), modules),
        }
    }
}

/// The module that defines what `path` names in the module `from`.
fn definer(modules: &BTreeMap<Name, Module>, from: &Name, path: &[String]) -> Name {
    let Some((first, rest)) = path.split_first() else { return from.clone() };
    let (child, here) = ([&from[..], std::slice::from_ref(first)].concat(), &modules[from]);
    let next = match first.as_str() {
        "crate" => Vec::new(),
        "self" => from.clone(),
        "super" => from[..from.len() - 1].to_vec(),
        _ if modules.contains_key(&child) => child,
        _ => match here.reexports.get(first).filter(|origin| origin[0] != *first) {
            Some(origin) => return definer(modules, from, &[origin, rest].concat()),
            None => return from.clone(),
        },
    };
    definer(modules, &next, rest)
}

/// For each module, those from which it takes anything.
fn imports() -> BTreeMap<String, BTreeSet<String>> {
    let mut modules = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new(), &mut modules);
    let of = |(name, module): (&Name, &Module)| {
        // `use a::b` followed by `b::c` takes from wherever `c` is defined.
        let expanded = module.uses.iter().filter(|path| path.len() > 1).filter_map(|path| {
            let import = module.uses.iter().find(|import| {
                import.len() > 1 && import.iter().rfind(|part| *part != "self") == Some(&path[0])
            });
            Some([import?, &path[1..]].concat())
        });
        let others = module.uses.iter().cloned().chain(expanded).map(|path| definer(&modules, name, &path));
        (name.join("/"), others.filter(|other| other != name).map(|other| other.join("/")).collect())
    };
    modules.iter().map(of).collect()
}

fn reachable(imports: &BTreeMap<String, BTreeSet<String>>, start: &str) -> BTreeSet<String> {
    let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&imports[start]));
    while let Some(module) = next.pop() {
        if seen.insert(module.clone()) {
            next.extend(&imports[module]);
        }
    }
    seen
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let imports = imports();
    assert!(imports["report"].contains("refusal") && imports["etcd/cluster"].contains("etcd/connection"));
    let mut circles = Vec::new();
    for (module, others) in &imports {
        let back: Vec<_> =
            others.iter().filter(|other| reachable(&imports, other).contains(module)).collect();
        circles.extend((!back.is_empty()).then(|| format!("{module} imports {back:?}")));
    }
    assert!(circles.is_empty(), "these imports lead back:\n{}", circles.join("\n"));
}

#[test]
fn nothing_imports_the_compatibility_module() {
    for (module, others) in imports().iter().filter(|(module, _)| !module.starts_with("compat")) {
        assert!(!others.iter().any(|other| other.starts_with("compat")), "{module} does");
    }
}

#[test]
fn the_handoffs_planners_import_only_plain_data() {
    let plain =
        ["handoff/plan", "handoff/model/", "etcd/model", "etcd/membership", "refusal", "rule", "text"];
    for (module, others) in imports().iter().filter(|(module, _)| module.starts_with("handoff/plan")) {
        for other in others {
            assert!(plain.iter().any(|start| other.starts_with(start)), "{module} imports {other}");
        }
    }
}
