#include "commands/flags/command_line.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <set>

#include "commands/flags/config_file.h"
#include "commands/flags/spelling.h"
#include "commands/train/run_folder.h"
#include "commands/version.h"
#include "core/error.h"

namespace titanite {
namespace {

struct CommandInfo {
    Command command;
    std::string name;
    std::string job;
    std::string example;
    std::vector<std::string> required;
};

const std::vector<CommandInfo> commands{
    {Command::train,
     "train",
     "Fine-tune or pre-train, alone or under mpirun",
     "mpirun -np 2 titanite train --model Qwen/Qwen3-VL-2B-Instruct --data chats.jsonl --out runs/first",
     {"model", "data", "out"}},
    {Command::eval,
     "eval",
     "Loss, perplexity and accuracy on a data set",
     "titanite eval --model runs/first/model --data test.jsonl --json",
     {"model", "data"}},
    {Command::generate,
     "generate",
     "Answer a prompt, or each question of a data set",
     "titanite generate --model runs/first/model --image photo.jpg --prompt 'What is this?'",
     {"model"}},
    {Command::inspect,
     "inspect",
     "Show samples as the model will see them; needs no weights",
     "titanite inspect --model Qwen/Qwen3-0.6B --data chats.jsonl --json",
     {"model", "data"}},
    {Command::plan,
     "plan",
     "Run a step of train without computing, for any number of ranks: its memory, traffic and time",
     "titanite plan --model qwen3-vl-8b --ranks 16 --gpu h100 --batch-size 64 --seq-len 4096 --images 1",
     {"model"}},
    {Command::prepare,
     "prepare",
     "Tokenize text into llm.c's token shards",
     "titanite prepare --model models/tiny --data corpus.jsonl --out shards",
     {"data", "out"}},
    {Command::new_model,
     "new",
     "Write a folder without weights, for --init scratch",
     "titanite new --model tiny-vl --out models/tiny",
     {"model", "out"}},
    {Command::export_model,
     "export",
     "Turn a checkpoint into a Hugging Face folder",
     "titanite export --checkpoint runs/first/checkpoints/step-100 --out models/first-100",
     {"checkpoint", "out"}},
    {Command::check,
     "check",
     "Compare every kernel on this machine's device with its reference, and try the collectives",
     "mpirun -np 2 titanite check",
     {}},
    {Command::microbench,
     "microbench",
     "Check and time each kernel at the published models' shapes",
     "titanite microbench --model qwen3-vl-2b --kernel 'attention*' --dtype bf16",
     {}},
};

void declare(CLI::App& parser, const Flag& flag) {
    CLI::Option* option = nullptr;
    if (flag.is_switch()) {
        option = parser.add_flag("--" + flag.name);
        option->description(flag.help);
    } else {
        const std::vector<std::string> usual = flag.words();
        std::string help = usual.empty() ? flag.help : flag.help + ". Default: " + usual[0];
        option = parser.add_option("--" + flag.name)->description(help);
        option->type_name(flag.choice() == nullptr ? flag.value_name
                                                   : fmt::to_string(fmt::join(flag.choice()->words, "|")));
        if (flag.is_list()) option->expected(1, -1)->allow_extra_args();
    }
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->group(flag.group);
}

// The model that the run of a config file made. Empty if that run has not begun.
fs::path trained_model(const fs::path& config, fs::path out) {
    std::error_code absent;
    const fs::path folder = fs::absolute(config).parent_path();
    if (config.filename().string().starts_with("config") && fs::exists(folder / metrics_file, absent) &&
        is_as_a_run_wrote_it(config))
        out = folder;  // the run may have been moved
    if (out.empty()) return {};
    if (fs::exists(out / unfinished_file, absent)) {
        throw InputError(
            "{}: the run in {} has not finished. Give --model, which `titanite export` can make of a checkpoint",
            config.string(), out.string());
    }
    if (fs::exists(out / "model", absent)) return out / "model";
    if (!is_written_by_a_run(config)) return {};
    throw InputError("{}: the run's model is not in {}. Give --model", config.string(), out.string());
}

// A file that describes a run names what the run began with. `eval` and `generate` are meant for what it made: the
// trained model, and the data that was held out.
void aim_at_trained_model(ModelSettings& model, const fs::path& config, const fs::path& out, bool had_lora,
                          const std::set<std::string>& given) {
    TuningSettings& tuning = model.tuning;
    const bool had_adapters = had_lora || !tuning.adapter.empty();
    const fs::path trained = given.contains("model") || given.contains("adapter") ? "" : trained_model(config, out);
    // Quantizing the merged model would not give the weights that the adapter was trained on.
    if (!trained.empty() && tuning.quantize != Quantize::none && fs::exists(trained.parent_path() / "adapter")) {
        tuning.adapter = trained.parent_path() / "adapter";
    } else if (!trained.empty() || given.contains("model")) {
        if (!trained.empty()) model.name = trained;
        if (!given.contains("init")) model.from_scratch = false;
        if (!given.contains("adapter")) tuning.adapter.clear();
        if (!given.contains("adapter") && !given.contains("quantize") && had_adapters) tuning.quantize = Quantize::none;
    }
}

void aim_at_held_out_data(DataSettings& data, const EvaluationSettings& evaluation, std::optional<double> split) {
    if (!evaluation.files.empty()) data.files = evaluation.files;
    if (evaluation.files.empty()) data.eval_split = split;
}

// The command line wins. Keys of other commands are passed over, so that one file can serve several.
void apply_config(const std::string& path, Settings& settings, std::set<std::string> given) {
    const std::vector<Flag> flags = flags_of(settings);
    Settings run;
    const std::vector<Flag> run_flags = flags_of(run);
    const bool uses_result = settings.command == Command::eval || settings.command == Command::generate;
    if (given.contains("steps") || given.contains("epochs")) given.insert({"steps", "epochs"});
    if (given.contains("eval-data") || given.contains("eval-split")) given.insert({"eval-data", "eval-split"});
    if (settings.command == Command::generate && given.contains("data")) given.insert("prompt");
    if (given.contains("chat-template") || given.contains("chat-format"))
        given.insert({"chat-template", "chat-format"});
    std::vector<std::string> names;
    std::ranges::transform(flags, std::back_inserter(names), &Flag::name);
    for (const ConfigEntry& entry : read_config_file(path)) {
        if (std::ranges::count(names, entry.name) == 0) {
            throw InputError("{} is not a flag; `titanite COMMAND --help` lists them.{}", entry.place,
                             did_you_mean(entry.name, names, ""));
        }
        const auto set_among = [&](const std::vector<Flag>& table, Command command) {
            for (const Flag& flag : table) {
                if (flag.name != entry.name || !flag.belongs_to(command)) continue;
                std::vector<std::string> words = entry.words;
                if (flag.is_path()) std::ranges::transform(words, words.begin(), expand_home);
                flag.set(words, entry.place);
            }
        };
        // For export it is a switch, and for the others a folder.
        const bool is_switch =
            entry.words == std::vector<std::string>{"true"} || entry.words == std::vector<std::string>{"false"};
        if (entry.name == "adapter" && is_switch != (settings.command == Command::export_model)) continue;
        if (!given.contains(entry.name)) set_among(flags, settings.command);
        if (uses_result && (entry.name == "out" || entry.name == "lora-rank" || entry.name.starts_with("eval-")))
            set_among(run_flags, Command::train);
        if (uses_result && std::ranges::count(std::array{"model", "init", "adapter", "quantize"}, entry.name) > 0)
            set_among(run_flags, Command::train);
    }
    if (settings.command == Command::eval && settings.reference.name.empty() && !run.run.out.empty()) {
        const ModelSettings& start = run.model;
        settings.reference = {start.name, start.tuning.adapter, start.from_scratch, start.tuning.quantize};
    }
    if (uses_result) aim_at_trained_model(settings.model, path, run.run.out, run.model.tuning.has_lora(), given);
    if (uses_result && !given.contains("data"))
        aim_at_held_out_data(settings.data, run.evaluation, run.data.eval_split);
}

// A config file may serve several commands, so some things are mistakes only on the command line.
void check_generate(const GenerateSettings& asked, const DataSettings& data, const std::set<std::string>& given,
                    const std::string& example) {
    if (!asked.prompt && data.files.empty())
        throw InputError("generate needs --prompt or --data. For example:\n  {}", example);
    if (given.contains("prompt") && given.contains("data"))
        throw InputError("--prompt and --data both say what to answer; give one");
    if (!asked.prompt && (!asked.images.empty() || !asked.videos.empty()))
        throw InputError("--image and --video go with --prompt; with --data, each record names its own");
    if (!asked.prompt && data.seq_len) throw InputError("--seq-len joins documents, which leaves --data no questions");
}

void check_loss(const ModelSettings& model, const DataSettings& data, const std::set<std::string>& given) {
    if (!model.loss.takes_pairs()) {
        for (const char* flag : {"dpo-beta", "reference"}) {
            if (given.contains(flag)) throw InputError("--{} needs --loss dpo", flag);
        }
        return;
    }
    if (model.encoding.train_on == TrainOn::all)
        throw InputError("--loss dpo scores each side's last answer, so it cannot take --train-on all");
    if (data.seq_len && !data.files.empty())
        throw InputError("--seq-len joins documents, and --loss dpo takes pairs; --max-tokens cuts each side");
}

Settings read_settings(const CLI::App& parser, const CommandInfo& info, const std::string& config) {
    Settings settings{.command = info.command};
    const std::vector<Flag> flags = flags_of(settings);
    std::set<std::string> given;
    for (const Flag& flag : flags) {
        if (!flag.belongs_to(info.command) || parser.count("--" + flag.name) == 0) continue;
        const std::vector<std::string>& words = parser.get_option("--" + flag.name)->results();
        flag.set(flag.is_list() ? words : std::vector{words.back()}, "--" + flag.name);
        given.insert(flag.name);
    }
    if (!config.empty()) apply_config(config, settings, given);
    for (const Flag& flag : flags) {
        if (flag.belongs_to(info.command) && std::ranges::count(info.required, flag.name) > 0 && flag.words().empty()) {
            throw InputError("{} needs --{}. For example:\n  {}", info.name, flag.name, info.example);
        }
    }
    if (settings.schedule.steps && settings.schedule.epochs)
        throw InputError("--steps and --epochs both set the run's length; give one");
    if (settings.data.eval_split && !settings.evaluation.files.empty())
        throw InputError("--eval-data and --eval-split both say what to evaluate on; give one");
    if (!settings.model.encoding.chat_template.empty() && !settings.model.encoding.chat_format.empty())
        throw InputError("--chat-template and --chat-format both replace the model's template; give one");
    if (settings.evaluation.every && !settings.evaluates())
        throw InputError("--eval-every needs --eval-data or --eval-split");
    if (info.command == Command::generate) check_generate(settings.generate, settings.data, given, info.example);
    check_loss(settings.model, settings.data, given);
    return settings;
}

std::string describe_unknown_command(const std::string& word) {
    std::vector<std::string> names;
    std::ranges::transform(commands, std::back_inserter(names), &CommandInfo::name);
    return word + " is not a command." + did_you_mean(word, names, "");
}

std::string describe_unknown_flag(const std::string& word, const CLI::App& parser) {
    std::vector<std::string> names;
    for (const CLI::Option* option : parser.get_options()) names.push_back(option->get_single_name());
    std::string typed = word.substr(0, word.find('='));
    typed.erase(0, typed.find_first_not_of('-'));
    return word + " is not a flag of this command." + did_you_mean(typed, names, "--");
}

}  // namespace

CommandLine parse_command_line(int argc, const char* const* argv) {
    CLI::App app("Trains Qwen, Llama and their relatives, from Hugging Face checkpoints or from scratch.", "titanite");
    app.set_version_flag("--version", describe_version,
                         "Print the version, the commit, the back ends and the libraries");
    app.footer("Each command has its own --help.")->require_subcommand(0, 1);
    app.get_formatter()->column_width(32);
    Settings defaults;
    std::string config;
    for (const CommandInfo& info : commands) {
        CLI::App& parser = *app.add_subcommand(info.name, info.job)->footer("Example:\n  " + info.example);
        parser.add_option("--config", config, "A TOML file of flags, such as `batch-size = 8`")->type_name("FILE");
        for (const Flag& flag : flags_of(defaults)) {
            if (flag.belongs_to(info.command)) declare(parser, flag);
        }
    }
    try {
        app.parse(argc, argv);
    } catch (const CLI::CallForHelp&) {
        return {.answer = app.help()};
    } catch (const CLI::CallForVersion& version) {
        return {.answer = version.what()};
    } catch (const CLI::ParseError& error) {
        const auto chosen = app.get_subcommands();
        const std::vector<std::string> unknown = app.remaining(true);
        std::string cause = error.what();
        if (!unknown.empty())
            cause =
                chosen.empty() ? describe_unknown_command(unknown[0]) : describe_unknown_flag(unknown[0], *chosen[0]);
        throw InputError("{}\nSee `titanite {}--help`", cause, chosen.empty() ? "" : chosen[0]->get_name() + " ");
    }
    for (const CommandInfo& info : commands) {
        if (app.got_subcommand(info.name)) return {read_settings(*app.get_subcommand(info.name), info, config)};
    }
    throw InputError("a command is needed\n\n{}", app.help());
}

}  // namespace titanite
