//! Writes the packages' manual pages and shell completions. As an example, it keeps the code that
//! renders pages out of the shipped program.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, Parser};
use clap_complete::Shell;
use clap_mangen::Man;

#[derive(Parser)]
struct Directories {
    pages: PathBuf,
    completions: PathBuf,
}

fn main() -> io::Result<()> {
    let Directories { pages, completions } = Directories::parse();
    fs::create_dir_all(&completions)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut kubetide::command(), "kubetide", &completions)?;
    }
    fs::create_dir_all(&pages)?;
    let mut command = kubetide::command().disable_help_subcommand(true);
    command.build();
    write_pages(&command, &pages)
}

fn write_pages(command: &Command, directory: &Path) -> io::Result<()> {
    let source = concat!("kubetide ", env!("CARGO_PKG_VERSION"));
    // An empty date would vanish from the title line, and the source would take its place.
    let page = Man::new(command.clone()).date("\"\"").source(source).manual("kubetide manual");
    page.generate_to(directory)?;
    let mut shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.try_for_each(|it| write_pages(it, directory))
}
