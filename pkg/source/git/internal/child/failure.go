package child

import (
	"bytes"
	"fmt"
	"strings"
)

// Failure is a run of git that ended badly.
type Failure struct {
	// Stderr holds what git said, and so what a server made it say.
	Stderr string
	exit   error
}

func (f *Failure) Error() string {
	// ssh frames its warnings with rows of @.
	words := strings.Join(strings.Fields(strings.ReplaceAll(f.Stderr, "@@", "")), " ")
	if words == "" {
		return "git: " + f.exit.Error()
	}
	return fmt.Sprintf("git said %.400q", words)
}

const maxStderr = 8 << 10

// firstLines keeps the start of what is written to it.
type firstLines struct{ text []byte }

func (l *firstLines) Write(p []byte) (int, error) {
	l.text = append(l.text, p[:min(len(p), maxStderr-len(l.text))]...)
	return len(p), nil
}

// String drops a line that was cut, since half a credential is not recognised.
func (l *firstLines) String() string {
	if len(l.text) < maxStderr {
		return string(l.text)
	}
	return string(l.text[:bytes.LastIndexByte(l.text, '\n')+1])
}
