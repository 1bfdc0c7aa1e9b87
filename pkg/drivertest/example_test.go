package drivertest_test

import (
	"os"
	"testing"

	"github.com/inline-csi/inline-csi/pkg/drivertest"
	"github.com/inline-csi/inline-csi/pkg/source/scratch"
)

// The body of a test, in a package whose TestMain calls [drivertest.Main].
func ExampleConform() {
	_ = func(t *testing.T) {
		drivertest.Conform(t, drivertest.Case{
			Kind:   scratch.Kind(),
			Volume: drivertest.Volume{Attributes: map[string]string{"medium": "memory"}},
			Check:  func(dir string) error { return os.WriteFile(dir+"/file", nil, 0o600) },
		})
	}
}
