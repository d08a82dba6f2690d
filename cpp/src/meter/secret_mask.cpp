#include "meter/secret_mask.h"

#include <algorithm>
#include <cctype>
#include <string_view>

namespace dlrt::meter {
namespace {

constexpr const char* mask_text = "***";
constexpr const char* blanks = " \t\r\n";

constexpr std::string_view secret_words[] = {
    "auth", "authorization", "bearer", "cookie", "creds",     "dsn",    "key", "pass", "pat",
    "pw",   "pwd",           "sas",    "sig",    "signature", "webhook"};
/// These count at the end of a word too, as in PGPASSWORD.
constexpr std::string_view secret_endings[] = {
    "accesskey", "apikey",     "credential", "credentials", "passphrase", "passwd",
    "password",  "privatekey", "secret",     "secretkey",   "secrets",    "token"};
/// How the tokens of Hugging Face, GitHub, GitLab, OpenAI, Slack, W&B and AWS begin, and JWTs.
constexpr std::string_view token_prefixes[] = {"hf_",    "ghp_", "gho_",  "ghs_",  "github_pat_",
                                               "glpat-", "sk-",  "xoxb-", "xoxp-", "wandb_v1_",
                                               "AKIA",   "ASIA", "eyJ"};
constexpr size_t min_token_length = 20;
/// A shorter value, such as "true", would be found in harmless arguments.
constexpr size_t min_variable_length = 8;

bool is_name_character(unsigned char c) {
  return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
}

/// True for "--hub-token" and "apiKey", but not for "--max-tokens" or "--tokenizer".
bool names_a_secret(std::string_view name) {
  std::vector<std::string> words(1);
  unsigned char last = ' ';
  for (const unsigned char c : name) {
    if (!std::isalpha(c) || (std::islower(last) && std::isupper(c))) words.emplace_back();
    if (std::isalpha(c)) words.back() += static_cast<char>(std::tolower(c));
    last = c;
  }
  return std::ranges::any_of(words, [](const std::string& word) {
    return std::ranges::count(secret_words, word) > 0 ||
           std::ranges::any_of(secret_endings, [&](auto end) { return word.ends_with(end); });
  });
}

/// Unlike a name such as "hf_datasets_cache_folder", a token has capitals or is hexadecimal.
bool looks_like_a_token(std::string_view word) {
  const auto is_random = [](unsigned char c) { return std::isupper(c) || std::isdigit(c); };
  return word.size() >= min_token_length && std::ranges::count_if(word, is_random) >= 6 &&
         std::ranges::any_of(token_prefixes, [&](auto start) { return word.starts_with(start); });
}

/// Where the value after a secret's name begins, in `name=x`, `"name": x` and `--name x`.
size_t value_after(const std::string& text, std::string_view name, size_t name_end) {
  const size_t next = text.find_first_not_of("\"'\\] \t\r\n", name_end);
  if (next == std::string::npos) return next;
  if (text[next] == '=' || text[next] == ':') return next + 1;
  const bool takes_next_word = name.starts_with('-') || name == "Bearer";
  return takes_next_word && std::isspace(static_cast<unsigned char>(text[name_end])) != 0
             ? next
             : std::string::npos;
}

/// Nothing tells where a value ends, so the mask goes to the end of the argument.
void mask_named_values(std::string& text) {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    size_t end = begin;
    while (end < text.size() && is_name_character(text[end])) ++end;
    const std::string_view word = std::string_view(text).substr(begin, end - begin);
    const size_t value = looks_like_a_token(word) ? begin
                         : names_a_secret(word)   ? value_after(text, word, end)
                                                  : std::string::npos;
    if (value != std::string::npos) {
      text.replace(value, std::string::npos, mask_text);
      return;
    }
    begin = end;
  }
}

/// Masks the user, the password and the query of a URL, and `user:password@host` with no scheme.
std::string without_credentials(std::string word) {
  const size_t scheme = word.find("://");
  const size_t begin = scheme != std::string::npos ? scheme + 3 : 0;
  if (const size_t at = word.rfind('@'); at != std::string::npos && at > begin) {
    // A password may hold a slash, but the "@" of hf://datasets/a/b@main follows no colon.
    const bool has_user =
        scheme != std::string::npos && word.find('@', begin) < word.find('/', begin);
    const size_t colon = word.find(':', begin);
    if (has_user || colon < at) {
      const size_t from = scheme != std::string::npos ? begin : colon + 1;
      word.replace(from, at - from, mask_text);
    }
  }
  // A "?" with no "=" after it is a wildcard.
  const size_t query = word.find('?', begin);
  if (scheme != std::string::npos && word.find('=', query) != std::string::npos)
    word.replace(query + 1, std::string::npos, mask_text);
  return word;
}

void mask_urls(std::string& text) {
  for (size_t begin = 0; begin < text.size();) {
    const size_t length = std::min(text.find_first_of(blanks, begin), text.size()) - begin;
    const std::string word = without_credentials(text.substr(begin, length));
    text.replace(begin, length, word);
    begin += word.size() + 1;
  }
}

std::vector<std::string_view> secret_variables(std::span<const std::string> environment) {
  std::vector<std::string_view> values;
  for (const std::string_view entry : environment) {
    const size_t equals = entry.find('=');
    if (equals == std::string_view::npos || entry.size() - equals <= min_variable_length) continue;
    const std::string_view name = entry.substr(0, equals);
    if (name != "PWD" && names_a_secret(name)) values.push_back(entry.substr(equals + 1));
  }
  return values;
}

}  // namespace

std::vector<std::string> mask_secrets(std::span<const std::string> command,
                                      std::span<const std::string> environment) {
  const std::vector<std::string_view> known = secret_variables(environment);
  std::vector<std::string> masked;
  bool follows_name = false;
  for (std::string text : command) {
    const bool is_value = follows_name && !text.starts_with("--");
    follows_name = std::ranges::all_of(text, is_name_character) && !text.ends_with(".py") &&
                   names_a_secret(text);
    for (const std::string_view secret : known) {
      for (size_t at = 0; (at = text.find(secret, at)) != std::string::npos;)
        text.replace(at, secret.size(), mask_text);
    }
    mask_urls(text);
    mask_named_values(text);
    masked.push_back(is_value ? mask_text : text);
  }
  return masked;
}

}  // namespace dlrt::meter
