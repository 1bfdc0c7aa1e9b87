package secrets

import (
	"encoding/base64"
	"net/url"
	"strconv"
	"strings"
	"unicode"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

const (
	// maxMessage is as much of a provider's error as is worth an event.
	maxMessage = 1024
	// maxSearched is larger, because the cause may follow a token of over 1 KiB.
	maxSearched = 8 * maxMessage
	// fragment is the shortest piece of a credential that is recognised on its
	// own. Errors quote parts too: a token's start, one field of a key file.
	fragment = 8
)

// redact makes a provider's message fit for events and logs: one short line,
// without any of the request's credentials.
func redact(message string, r volume.Request) string {
	// The surplus shows whether the last bytes start a credential.
	m := newMask(message[:min(len(message), maxSearched+fragment)])
	for _, token := range r.Tokens {
		m.hideCredential(token.Value.Reveal())
	}
	for _, value := range r.Secrets {
		m.hideCredential(value.Reveal())
	}

	var out strings.Builder
	for i := range min(len(message), maxSearched) {
		if !m.hidden[i] {
			out.WriteByte(message[i])
		} else if i == 0 || !m.hidden[i-1] {
			out.WriteString("[redacted]")
		}
	}
	text := out.String()
	if len(text) > maxMessage || len(message) > maxSearched {
		text = text[:min(len(text), maxMessage)] + "..."
	}
	words := strings.FieldsFunc(strings.ToValidUTF8(text, " "), func(c rune) bool {
		return c == ' ' || !unicode.IsPrint(c)
	})
	return strings.Join(words, " ")
}

// mask marks the bytes of a text that must not be shown.
type mask struct {
	text   string
	hidden []bool
	// starts says where each fragment of the text occurs, so that a large
	// Secret is read once, not once for each byte of the text.
	starts map[string][]int
}

func newMask(text string) mask {
	m := mask{text: text, hidden: make([]bool, len(text)), starts: map[string][]int{}}
	for i := 0; i+fragment <= len(text); i++ {
		m.starts[text[i:i+fragment]] = append(m.starts[text[i:i+fragment]], i)
	}
	return m
}

// hideCredential hides value in the spellings that an error may give it.
func (m mask) hideCredential(value string) {
	unquote := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	asSent := unquote(toJSON(value))
	for _, spelling := range []string{
		value,
		strings.TrimSpace(value),
		asSent,
		unquote(strconv.Quote(value)),
		unquote(strconv.Quote(asSent)),
		url.QueryEscape(value),
		base64.RawStdEncoding.EncodeToString([]byte(value)),
	} {
		m.hide(spelling)
	}
}

func (m mask) hide(secret string) {
	if len(secret) < fragment {
		for i := range len(m.text) {
			if strings.HasPrefix(m.text[i:], secret) {
				m.mark(i, len(secret))
			}
		}
		return
	}
	for i := 0; i+fragment <= len(secret); i++ {
		piece := secret[i : i+fragment]
		for _, start := range m.starts[piece] {
			m.mark(start, fragment)
		}
		delete(m.starts, piece)
	}
}

func (m mask) mark(start, length int) {
	for i := range length {
		m.hidden[start+i] = true
	}
}
