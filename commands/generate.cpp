// titanite generate: answers one prompt, printing each token as it comes.
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "commands/commands.h"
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

// --max-tokens limits the prompt and the answer together, as it does a training sample.
int64_t answer_limit(const GenerateSettings& settings, std::optional<int64_t> max_tokens, int64_t prompt_tokens) {
    if (!max_tokens) return settings.max_new_tokens;
    if (*max_tokens <= prompt_tokens) {
        throw InputError(
            "the prompt has {} tokens, so --max-tokens {} leaves no room for an answer; --max-new-tokens limits the "
            "answer alone",
            prompt_tokens, *max_tokens);
    }
    return std::min(settings.max_new_tokens, *max_tokens - prompt_tokens);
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
    const Tokenizer& tokenizer = source.encoder.tokenizer();
    const std::vector<int32_t> stops = source.encoder.stop_tokens();
    Sample unseen = encode_prompt(settings.generate,
                                  {settings.data.media_roots.begin(), settings.data.media_roots.end()}, source.encoder);
    const int64_t limit =
        answer_limit(settings.generate, settings.model.encoding.max_tokens, std::ssize(unseen.input_ids));
    const Machine machine(settings.machine, Layout{.fsdp = world.size()}, world, &source.spec);
    if (world.rank() != 0) return;  // one sequence is no work to share

    Mesh alone(*machine.device);
    const auto model = build_model(source, alone, settings.seed);
    Generator generator(*model, std::ssize(unseen.input_ids) + limit);
    const Sampling sampling{settings.generate.temperature, settings.generate.top_k, settings.generate.top_p};
    const Random random(settings.seed, "sampling");
    AnswerPrinter printer;
    int64_t count = 0;
    for (; count < limit; count++) {
        const int32_t token = sampling.pick(generator.next_logits(unseen), random.uniform(count));
        if (std::find(stops.begin(), stops.end(), token) != stops.end()) break;
        if (!tokenizer.is_special(token)) printer.add(tokenizer.decode(token));
        unseen = {.input_ids = {token}};
    }
    printer.add("\n");
    if (count == limit)
        log::warning(fmt::format("the answer was cut at {}; --max-new-tokens allows more", count_of(limit, "token")));
}

}  // namespace titanite
