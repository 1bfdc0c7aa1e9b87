package volume_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/inline-csi/inline-csi/pkg/volume"
)

type whoami struct{}

func (whoami) Prepare(_ context.Context, r volume.Request, _ volume.Workspace) (volume.Content, error) {
	name := r.Pod.Namespace + "/" + r.Pod.ServiceAccount
	return volume.Content{Tree: volume.Files{{Path: "identity", Mode: 0o444, Data: []byte(name)}}}, nil
}

// A source only describes content, so it can be called without a driver.
func ExampleSource() {
	var source volume.Source = whoami{}
	content, err := source.Prepare(context.Background(), volume.Request{Pod: volume.Pod{Namespace: "shop", ServiceAccount: "web"}}, nil)
	file := content.Tree.(volume.Files)[0]
	fmt.Println(file.Path, string(file.Data), err)
	// Output: identity shop/web <nil>
}

// The ID is what `printf %s%s UID NAME | sha256sum` prints.
func ExampleHandle() {
	fmt.Println(volume.Handle("3f2b", "work"))
	// Output: csi-7e404b964cd646afbabc272e256876be006008ea79693bd6f188840e36d4303b
}

func ExamplePattern_Match() {
	for _, pattern := range []volume.Pattern{"example.com/web/*", "example.com/web/**"} {
		fmt.Println(pattern.Match("example.com/web/site"), pattern.Match("example.com/web/a/b"))
	}
	// Output:
	// true false
	// true true
}

func ExampleAccess_Allows() {
	access := volume.Access{Namespaces: []volume.Pattern{"team-*"}, ServiceAccounts: []volume.Pattern{"build"}}
	fmt.Println(access.Allows(volume.Pod{Namespace: "team-a", ServiceAccount: "build"}))
	fmt.Println(access.Allows(volume.Pod{Namespace: "team-a", ServiceAccount: "web"}))
	// Output:
	// true
	// false
}

func ExampleAttributes_Space() {
	fmt.Println(volume.Attributes{"size": "1Ki", "medium": "Memory"}.Space())
	_, err := volume.Attributes{"size": "1GB"}.Space()
	fmt.Println(err)
	// Output:
	// {memory 1024 0 0} <nil>
	// attribute size: "1GB" has no Kubernetes unit: write 1Gi
}

func ExampleErrorf() {
	err := volume.Errorf(volume.ErrDenied, "the policy does not allow %q", "this")
	fmt.Println(err, errors.Is(err, volume.ErrDenied))
	// Output: the policy does not allow "this" true
}

func ExampleSecret() {
	secrets := map[string]volume.Secret{"password": volume.NewSecret("hunter2")}
	fmt.Printf("%v %#v %s\n", secrets, secrets["password"], secrets["password"].Reveal())
	// Output: map[password:[redacted]] [redacted] hunter2
}
