#include "data/chat/template_probe.h"

#include <algorithm>

#include "data/chat/markers.h"

namespace titanite {
namespace {

constexpr int64_t steps_for_any_chat = 10'000'000;
constexpr int64_t steps_for_a_byte = 100;

Turn probe_turn(Role role, Turn::Content content, Json fields = {}) {
    return {role, {{.text = fmt::format("Words of the {}.", role_name(role))}}, content, true, std::move(fields)};
}

class Prober {
public:
    Prober(const jinja::Template& program, const Json& variables) : program_(program), variables_(variables) {}

    // Finds the plainest chat whose answer the template shows. The other probes start from that one.
    void start() {
        std::string problem;
        for (const bool has_system : {false, true}) {
            for (const Turn::Content content : {Turn::Content::string, Turn::Content::parts}) {
                has_system_ = has_system;
                content_ = content;
                try {
                    if (shows(run(chat(2)), Role::assistant, TextSource::Kind::content)) return;
                } catch (const SetupError&) {
                    throw;
                } catch (const InputError& error) {
                    if (problem.empty()) problem = error.what();
                }
            }
        }
        throw InputError("{}", problem.empty() ? "it does not write a chat's answers" : problem);
    }

    Shapes shapes() const {
        Shapes shapes;
        const bool usual_is_parts = content_ == Turn::Content::parts;
        for (const Role role : {Role::system, Role::user, Role::assistant, Role::tool}) {
            Record record = role == Role::tool ? chat_with_call({{"x", "y"}}) : chat(1, role == Role::system);
            std::ranges::find(record.turns, role, &Turn::role)->content =
                usual_is_parts ? Turn::Content::string : Turn::Content::parts;
            (usual_is_parts ? shapes.string : shapes.parts)[static_cast<int>(role)] =
                can_show(record, role, TextSource::Kind::content);
        }
        Record call = chat_with_call({{"x", "y"}});
        shapes.arguments_as_string =
            can_show(chat_with_call(R"({"x": "y"})"), Role::assistant, TextSource::Kind::arguments) ||
            !can_show(call, Role::assistant, TextSource::Kind::arguments);
        *std::ranges::find(call.turns, Role::assistant, &Turn::role) = {
            Role::assistant, {}, Turn::Content::null, true, call_fields({{"x", "y"}})};
        shapes.null_content = can_show(call, Role::user, TextSource::Kind::content);
        shapes.videos = has_place_for_video();
        return shapes;
    }

    // The header is as much of the generation prompt as stands before an earlier answer, and a think block belongs to
    // the answer. The end marker is the first special token after one.
    AnswerFrame frame(const Tokenizer& tokenizer) const {
        const Run plain = run(chat(2));
        const std::string_view text = plain.text.bytes();
        std::vector<Stretch> answers = find_stretches(plain.text, plain.sources);
        std::erase_if(answers, [&](const Stretch& stretch) {
            return stretch.first_data == Stretch::none || !plain.is_of(stretch.turn, Role::assistant);
        });
        AnswerFrame frame{generation_prompt()};
        const std::string_view before = answers[0].before(text);
        if (frame.header.empty()) frame.header = before;
        frame.header.resize(std::min({frame.header.size(), frame.header.find("<think>"), before.size()}));
        while (before.find(frame.header) == before.npos) frame.header.pop_back();

        for (const std::string_view after : {answers[0].after(text), answers.back().after(text)}) {
            for (size_t at = 0; at < after.size(); at++) {
                const std::optional<int32_t> token = tokenizer.added_token_at(after.substr(at));
                if (!token || !tokenizer.is_special(*token)) continue;
                frame.end_marker = tokenizer.decode(*token);
                break;
            }
        }
        return frame;
    }

    // The added tokens outside the answers, and the end marker. A first BOS marks no turn, and answers may type
    // <think>.
    std::vector<int32_t> markers(const Tokenizer& tokenizer, const AnswerFrame& frame) const {
        const Run plain = run(chat(2));
        const std::vector<bool> in_answer =
            find_supervised(plain.text, plain.sources, plain.record, frame, TrainOn::answers, false);
        std::vector<int32_t> markers;
        if (!frame.end_marker.empty()) markers.push_back(*tokenizer.find(frame.end_marker));
        for (size_t at = 0; at < in_answer.size(); at++) {
            const std::optional<int32_t> token = tokenizer.added_token_at(plain.text.bytes().substr(at));
            if (!token || in_answer[at] || (at == 0 && token == tokenizer.bos())) continue;
            const std::string name = tokenizer.decode(*token);
            if (name.size() > 2 && name[0] == '<' ? name.find("think") == name.npos : tokenizer.is_special(*token))
                markers.push_back(*token);
        }
        return markers;
    }

private:
    struct Run {
        Record record;
        std::vector<TextSource> sources;
        std::vector<int64_t> shown;
        jinja::Text text;

        bool is_of(int turn, Role role) const { return turn != TextSource::no_turn && record.turns[turn].role == role; }
    };

    Run run(Record record, bool add_generation_prompt = false) const {
        Messages messages(record, {}, variables_);
        jinja::Text text = run_template(program_, messages, add_generation_prompt);
        return {std::move(record), messages.sources, messages.count_shown(text), std::move(text)};
    }

    // To print a list of parts whole, as Python would, is not to show it.
    static bool shows(const Run& run, Role role, TextSource::Kind kind) {
        bool found = false;
        for (size_t i = 0; i < run.sources.size(); i++) {
            const TextSource& source = run.sources[i];
            if (run.shown[i] > 0 && source.kind == TextSource::Kind::part_syntax) return false;
            found |= run.shown[i] > 0 && source.kind == kind && run.is_of(source.turn, role);
        }
        return found;
    }

    bool can_show(Record record, Role role, TextSource::Kind kind) const {
        try {
            return shows(run(std::move(record)), role, kind);
        } catch (const InputError&) {
            return false;
        }
    }

    bool has_place_for_video() const {
        Record record = chat(1);
        record.turns.end()[-2].parts.push_back({.kind = Part::Kind::video, .video = std::make_shared<VideoSource>()});
        try {
            return run(std::move(record)).text.bytes().find(marker::video_pad) != std::string::npos;
        } catch (const InputError&) {
            return false;
        }
    }

    Record chat(int exchanges, bool wants_system = false) const {
        Record record;
        if (has_system_ || wants_system) record.turns.push_back(probe_turn(Role::system, content_));
        for (int i = 0; i < 2 * exchanges; i++)
            record.turns.push_back(probe_turn(i % 2 == 0 ? Role::user : Role::assistant, content_));
        return record;
    }

    static constexpr const char* call_id = "call00001";  // Mistral's have nine letters

    static Json call_fields(const Json& arguments) {
        const Json call{{"type", "function"}, {"id", call_id}, {"function", {{"name", "f"}, {"arguments", arguments}}}};
        return {{"tool_calls", Json::array({call})}};
    }

    Record chat_with_call(const Json& arguments) const {
        Record record = chat(1);
        record.turns.back() = {Role::assistant, {}, content_, true, call_fields(arguments)};
        record.turns.push_back(probe_turn(Role::tool, content_, {{"name", "f"}, {"tool_call_id", call_id}}));
        return record;
    }

    std::string generation_prompt() const {
        Record question = chat(1);
        question.turns.pop_back();
        try {
            const jinja::Text open = run(question, true).text, closed = run(question).text;
            const std::string_view bytes = open.bytes(), others = closed.bytes();
            return {std::ranges::mismatch(bytes, others).in1, bytes.end()};
        } catch (const InputError&) {  // a template for training may want every chat to end with an answer
            return "";
        }
    }

    const jinja::Template& program_;
    const Json& variables_;
    bool has_system_ = false;
    Turn::Content content_ = Turn::Content::string;
};

}  // namespace

jinja::Text run_template(const jinja::Template& program, Messages& messages, bool add_generation_prompt) {
    messages.variables.set(jinja::Text("add_generation_prompt"), add_generation_prompt);
    return program.render(messages.variables, steps_for_any_chat + steps_for_a_byte * messages.size);
}

TemplateHabits probe_template(const jinja::Template& program, const Json& variables, const Tokenizer& tokenizer) {
    Prober prober(program, variables);
    prober.start();
    const AnswerFrame frame = prober.frame(tokenizer);
    return {prober.shapes(), frame, prober.markers(tokenizer, frame)};
}

}  // namespace titanite
