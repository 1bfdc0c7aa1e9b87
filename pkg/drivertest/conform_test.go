package drivertest

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

func TestMain(m *testing.M) { Main(m) }

// flawed is a sound source, until its flaw changes the answer.
type flawed func(r volume.Request, c *volume.Content) error

func (flaw flawed) Prepare(_ context.Context, r volume.Request, _ volume.Workspace) (volume.Content, error) {
	content := volume.Content{Tree: volume.Files{{Path: "greeting", Mode: 0o644}}}
	err := flaw(r, &content)
	return content, err
}

func TestEachFlawFailsItsCheck(t *testing.T) {
	var calls atomic.Int32
	for _, c := range []struct {
		name  string
		fails string
		flaw  flawed
	}{
		{"none", "", func(volume.Request, *volume.Content) error { return nil }},
		{"gives the wrong content", "PublishesAndLeavesNothing", func(_ volume.Request, c *volume.Content) error {
			c.Tree = volume.Files{}
			return nil
		}},
		{"serves one pod only", "ServesPodsConcurrently", func(r volume.Request, _ *volume.Content) error {
			if r.Pod.UID == "replica-1" {
				return errors.New("taken")
			}
			return nil
		}},
		{"cannot prepare a volume twice", "SurvivesRestartAndReboot", func(r volume.Request, _ *volume.Content) error {
			if r.Pod.UID == "uid-default-pod" && calls.Add(1) > 2 {
				return errors.New("prepared before")
			}
			return nil
		}},
		{"panics at an empty attribute", "RefusesBadAttributesClearly", func(r volume.Request, c *volume.Content) error {
			c.Revision = r.Attributes["flawed"][:1]
			return nil
		}},
		{"leaks a token", "KeepsCredentialsOutOfLogsAndState", func(r volume.Request, c *volume.Content) error {
			c.Revision = r.Tokens["conformance"].Value.Reveal()
			return nil
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			source := Case{
				Kind:   volume.Kind{Name: "flawed", New: func(volume.Policy) (volume.Source, error) { return c.flaw, nil }},
				Policy: "flawed: {}",
				Volume: Volume{ReadOnly: true, Attributes: map[string]string{"flawed": "x"}},
				Check:  func(dir string) error { _, err := os.Stat(dir + "/greeting"); return err },
			}
			var failed []string
			for _, check := range checks {
				if check.run(newTrial(t, source)) != nil {
					failed = append(failed, check.name)
				}
			}
			if c.fails == "" && len(failed) > 0 || c.fails != "" && !slices.Contains(failed, c.fails) {
				t.Errorf("failed %v, want %q", failed, c.fails)
			}
		})
	}
}
