// titanite generate: answers one prompt, printing each token as it comes. generate/ answers a whole data set.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "commands/commands.h"
#include "commands/generate/answer_data.h"
#include "commands/generate/answerer.h"
#include "commands/setup/machine.h"
#include "commands/setup/model_source.h"
#include "core/json.h"
#include "core/log.h"
#include "core/random.h"
#include "core/text.h"
#include "model/generator.h"
#include "model/sampling.h"

namespace titanite {
namespace {

Sample encode_prompt(const GenerateSettings& settings, const std::vector<fs::path>& roots, const Encoder& encoder) {
    Encoder::Prompt prompt{*settings.prompt, {}, settings.system, settings.raw, settings.no_think};
    for (const std::string& image : settings.images) prompt.images.push_back(find_under(roots, image));
    for (const std::string& video : settings.videos) prompt.videos.push_back(find_under(roots, video));
    Sample sample = encoder.encode_prompt(prompt);
    for (const std::string& warning : sample.warnings) log::warning(warning);
    return sample;
}

// A token can end inside a character. Text is held back until it is whole, and what never is becomes U+FFFD.
class AnswerPrinter {
public:
    void add(const std::string& bytes) {
        held_ += bytes;
        const std::string text = valid_utf8(held_);
        if (text.ends_with("\uFFFD")) return;
        held_.clear();
        fmt::print("{}", isatty(STDOUT_FILENO) != 0 ? printable(text) : text);
        std::fflush(stdout);
    }

private:
    static std::string valid_utf8(const std::string& bytes) { return Json::parse(json_line(bytes)); }

    std::string held_;
};

}  // namespace

void run_generate(const Settings& settings, World& world) {
    const ModelSource source(settings.model, Command::generate);
    const GenerateSettings& asked = settings.generate;
    if (!asked.prompt) return answer_data(settings, source, world);
    const Tokenizer& tokenizer = source.encoder.tokenizer();
    const Sample prompt =
        encode_prompt(asked, {settings.data.media_roots.begin(), settings.data.media_roots.end()}, source.encoder);
    const int64_t limit = answer_limit(asked, source.encoder.options().max_tokens, prompt);
    const Machine machine(settings.machine, Layout{.fsdp = world.size()}, world, &source.spec);
    if (world.rank() != 0) return;  // one sequence is no work to share

    Mesh alone(*machine.device);
    const auto model = build_model(source, alone, settings.seed);
    Generator generator(*model, 1, std::ssize(prompt.input_ids) + limit, {asked.temperature, asked.top_k, asked.top_p},
                        source.encoder.stop_tokens());
    generator.start({prompt, limit, Random(settings.seed, "sampling")});
    AnswerPrinter printer;
    NextToken next{};
    while (!next.is_last) {
        next = generator.advance()[0];
        if (!next.is_stop && !tokenizer.is_special(next.token)) printer.add(tokenizer.decode(next.token));
    }
    printer.add("\n");
    if (!next.is_stop)
        log::warning(fmt::format("the answer was cut at {}; --max-new-tokens allows more", count_of(limit, "token")));
}

}  // namespace titanite
