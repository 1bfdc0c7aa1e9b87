// Package testprovider is a Secrets Store provider for tests. It serves the real
// protocol on a real socket, answers as the test says, and keeps what it was asked.
package testprovider

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/secrets-store-csi-driver/provider/v1alpha1"
)

// TokensKey is the attribute that holds the pod's tokens.
const TokensKey = "csi.storage.k8s.io/serviceAccount.tokens"

// Call is one Mount request, decoded as real providers decode it.
type Call struct {
	Raw        *v1alpha1.MountRequest
	Attributes map[string]string
	Secrets    map[string]string
	Tokens     map[string]Token
	Permission int32
}

// Token is a service account token as kubelet describes it.
type Token struct {
	Token   string    `json:"token"`
	Expires time.Time `json:"expirationTimestamp"`
}

// Answer decides the outcome of a call.
type Answer func(ctx context.Context, call Call) (*v1alpha1.MountResponse, error)

// Files answers with these contents by path, in the mode that the call asks for.
func Files(contents map[string]string) Answer {
	return func(_ context.Context, call Call) (*v1alpha1.MountResponse, error) {
		var files []*v1alpha1.File
		// The order of a map changes between calls, as that of AWS's files does.
		for path, text := range contents {
			files = append(files, &v1alpha1.File{Path: path, Mode: call.Permission, Contents: []byte(text)})
		}
		return Reply(files...), nil
	}
}

// Reply is a successful reply. Its versions never change, like those of Vault's
// provider when it has no key to derive them with.
func Reply(files ...*v1alpha1.File) *v1alpha1.MountResponse {
	reply := &v1alpha1.MountResponse{Files: files}
	for _, file := range files {
		reply.ObjectVersion = append(reply.ObjectVersion, &v1alpha1.ObjectVersion{Id: file.GetPath()})
	}
	return reply
}

// Fixed gives the same reply to every call.
func Fixed(reply *v1alpha1.MountResponse) Answer {
	return func(context.Context, Call) (*v1alpha1.MountResponse, error) { return reply, nil }
}

// Fail answers with an error.
func Fail(code codes.Code, message string) Answer {
	return func(context.Context, Call) (*v1alpha1.MountResponse, error) {
		return nil, status.Error(code, message)
	}
}

// Provider is a running provider.
type Provider struct {
	v1alpha1.UnimplementedCSIDriverProviderServer
	server *grpc.Server

	mu     sync.Mutex
	answer Answer
	calls  []Call
}

// Start serves <dir>/<name>.sock until Stop or the end of the test.
func Start(t testing.TB, dir, name string, answer Answer) *Provider {
	t.Helper()
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	listener, err := net.Listen("unix", filepath.Join(dir, name+".sock"))
	if err != nil {
		t.Fatal(err)
	}
	p := &Provider{server: grpc.NewServer(), answer: answer}
	v1alpha1.RegisterCSIDriverProviderServer(p.server, p)
	go p.server.Serve(listener) //nolint:errcheck // it ends with Stop
	t.Cleanup(p.Stop)
	return p
}

// Stop breaks off all calls and removes the socket.
func (p *Provider) Stop() { p.server.Stop() }

// Set changes the answer to later calls.
func (p *Provider) Set(answer Answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.answer = answer
}

// Calls returns the well-formed calls so far.
func (p *Provider) Calls() []Call {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.calls)
}

// Mount refuses what a real provider would refuse, and leaves the rest to the answer.
func (p *Provider) Mount(ctx context.Context, request *v1alpha1.MountRequest) (*v1alpha1.MountResponse, error) {
	call, err := decode(request)
	if err != nil {
		return nil, status.Errorf(codes.InvalidArgument, "malformed request: %v", err)
	}
	p.mu.Lock()
	p.calls = append(p.calls, call)
	answer := p.answer
	p.mu.Unlock()
	return answer(ctx, call)
}

func decode(request *v1alpha1.MountRequest) (Call, error) {
	call := Call{Raw: request}
	err := errors.Join(
		json.Unmarshal([]byte(request.GetAttributes()), &call.Attributes),
		json.Unmarshal([]byte(request.GetSecrets()), &call.Secrets),
		json.Unmarshal([]byte(request.GetPermission()), &call.Permission),
	)
	if tokens, ok := call.Attributes[TokensKey]; ok {
		err = errors.Join(err, json.Unmarshal([]byte(tokens), &call.Tokens))
	}
	if request.GetTargetPath() == "" {
		err = errors.Join(err, errors.New("target_path is empty"))
	}
	return call, err
}
