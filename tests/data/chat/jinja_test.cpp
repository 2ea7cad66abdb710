// The interpreter, against what transformers' Jinja writes, and at its limits.
#include "core/random.h"
#include "data/chat/jinja/template.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

jinja::Text run_jinja(const std::string& source, const jinja::Dict& variables = {}) {
    return jinja::Template(source, "t.jinja").render(variables, 300'000);
}

std::string jinja_error(const std::string& source) {
    return input_error([&] { run_jinja(source); });
}

std::string repeated(const std::string& text, int times) {
    std::string all;
    for (int i = 0; i < times; i++) all += text;
    return all;
}

}  // namespace

TEST_CASE("jinja: writes what transformers' does, and fails where it does") {
    const std::vector<Json> cases = read_lines(fixture("jinja.jsonl"));
    REQUIRE(cases.size() > 60);
    for (const Json& each : cases) {
        const std::string source = each["template"];
        INFO(source);
        if (each["text"].is_null()) {
            CHECK(jinja_error(source).starts_with("t.jinja:1: "));
        } else {
            CHECK(std::string(run_jinja(source).bytes()) == each["text"].get<std::string>());
        }
    }
}

TEST_CASE("jinja: a byte keeps its origin however it is cut, joined or quoted") {
    const jinja::Dict variables{{{jinja::Text("x"), jinja::Text(" a\"é,b ", 7)}}};
    const auto origins = [&](const std::string& source) {
        const jinja::Text text = run_jinja(source, variables);
        std::string marks;
        for (size_t at = 0; at < text.size(); at++) marks += text.is_generated(at) ? 'g' : '0' + text.origin(at);
        return marks;
    };
    CHECK(origins("<{{ '(' + x | trim ~ ')' }}") == "007777770");
    CHECK(origins("{{ x.split(',') | reverse | join('--') | upper }}") == "770077777");
    CHECK(origins("{{ [x[1:3]] | tojson }}{{ [x[1]] }}") == "007770000700");
    CHECK(origins("{% macro m(y) %}.{{ y }}{% endmacro %}{% set s %}{{ m(x[-2]) }}{% endset %}{{ s * 2 }}") == "0707");
    CHECK(origins("{{ x[:3].replace('a', '<|>') }}") == "77777");
    CHECK(origins("a{% generation %}b{{ x[0] }}{% endgeneration %}c") == "0gg0");
}

TEST_CASE("jinja: what it cannot do is an error with the line, and never a guess") {
    for (const std::string source :
         {"{{ 'a' | wordwrap }}", "{{ 1 is escaped }}", "{% include 'x' %}", "{{ 'a'.zfill(3) }}", "{{ 2 ** 70 }}",
          "{{ '%5s' % 1 }}", "{{ '{:>4}'.format(1) }}", "{{ range(3) }}", "{{ {}.items }}", "{{ cycler(1) }}",
          "{{ 'a'.startswith('a', 1) }}", "{{ 1.5 | round(0, 'ceil') }}", "{% for a in [1] recursive %}{% endfor %}",
          "{% for a in [1] %}{{ loop.changed(a) }}{% endfor %}"}) {
        INFO(source);
        check_mentions(jinja_error("one\n{# two\n#}\n" + source), {"t.jinja:4: ", "not supported"});
        CHECK_THROWS_AS(run_jinja(source), SetupError);
    }
    check_mentions(jinja_error("\n{{ raise_exception('Roles must ' ~ 'alternate') }}"), {":2: ", "must alternate"});
    check_mentions(jinja_error("\n\n{{ message.role }}"), {":3: ", "message is undefined"});
}

TEST_CASE("jinja: its steps, its depth and its output are bounded") {
    const std::string often = "{% set ns = namespace(x=['a'], s='a') %}{% for i in range(1000) %}";
    for (const std::string& source :
         Words{"{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
               "{{ 'a' * 99999999999 }}", "{{ [] * 99999999999 }}", "{{ 1 ** 99999999999 }}",
               "{{ [1] | tojson(indent=99999999999) }}", often + "{% set ns.s = ns.s + ns.s %}{% endfor %}",
               often + "{% set ns.x = [ns.x, ns.x] if i < 99 else ns.x %}{% endfor %}{{ ns.x == ns.x }}"}) {
        INFO(source);
        check_mentions(jinja_error(source), {"over 300000 steps"});
    }
    for (const std::string& source :
         Words{"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", often + "{% set ns.x = [ns.x] %}{% endfor %}",
               often + "{% set ns.x = [ns.x].count %}{% endfor %}",
               "{{ " + repeated("(", 9999) + repeated(")", 9999) + "}}", "{{ " + repeated("not ", 9999) + " }}",
               "{{ " + repeated("- ", 9999) + " }}", "{{ 1" + repeated("+1", 9999) + " }}",
               repeated("{% if 1 %}", 9999)}) {
        INFO(source.substr(0, 100));
        check_mentions(jinja_error(source), {"nested over"});
    }
    check_mentions(jinja_error(std::string(2 << 20, 'a')), {"over 1 MiB"});
    CHECK(run_jinja("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns.me.me == ns }}").bytes() == "True");
}

TEST_CASE("jinja: a template spliced from others gives text or an error") {
    const std::vector<Json> cases = read_lines(fixture("jinja.jsonl"));
    const Random random(0, "splices");
    int rendered = 0;
    for (uint64_t draw = 0; draw < 20'000; draw += 5) {
        std::string source = cases[random.bits(draw) % cases.size()]["template"];
        const std::string other = cases[random.bits(draw + 1) % cases.size()]["template"];
        const size_t length = random.bits(draw + 2) % 6;
        source.replace(random.bits(draw + 3) % source.size(), length, other, random.bits(draw + 4) % other.size(),
                       length);
        const std::string error = jinja_error(source);
        rendered += error == "no error" ? 1 : 0;
        if (error != "no error") REQUIRE(error.starts_with("t.jinja:"));
    }
    CHECK(rendered > 500);
}

}  // namespace titanite::test
