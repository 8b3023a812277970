package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	utilexec "k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
)

// cluster is what the plugin needs of an API server. A path is as in "/api/v1/nodes".
type cluster interface {
	get(ctx context.Context, path string, query url.Values, into runtime.Object) error
	// send makes a POST, a PUT or a DELETE. The object, unless it is nil, is replaced by the answer.
	send(ctx context.Context, method, path string, object runtime.Object) error
	// exec runs a command in a pod, and returns its exit status. The input may be nil.
	exec(ctx context.Context, pod *corev1.Pod, command []string, in io.Reader, out, errOut io.Writer) (int, error)
}

type api struct {
	config *rest.Config
	client *rest.RESTClient
}

func newAPI(source clientcmd.ClientConfig) (cluster, error) {
	config, err := source.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	config.QPS, config.Burst, config.ContentType = 50, 100, runtime.ContentTypeJSON
	config.WarningHandler = rest.NoWarnings{}
	client, err := kube.NewClient(config)
	if err != nil {
		return nil, err
	}
	return &api{config, client.Core}, nil
}

func (a *api) get(ctx context.Context, path string, query url.Values, into runtime.Object) error {
	request := a.client.Get().AbsPath(path)
	for name := range query {
		request.Param(name, query.Get(name))
	}
	return decode(request.Do(ctx), into)
}

func (a *api) send(ctx context.Context, method, path string, object runtime.Object) error {
	request := a.client.Verb(method).AbsPath(path)
	if object == nil {
		return request.Do(ctx).Error()
	}
	return decode(request.Body(object).Do(ctx), object)
}

// decode uses plain JSON and not kube.Scheme, which lacks some kinds that the plugin reads, such as DaemonSet.
func decode(result rest.Result, into runtime.Object) error {
	if err := result.Error(); err != nil {
		return err
	}
	body, _ := result.Raw()
	return json.Unmarshal(body, into)
}

func (a *api) exec(
	ctx context.Context, pod *corev1.Pod, command []string, in io.Reader, out, errOut io.Writer,
) (int, error) {
	address := a.client.Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").URL()
	address.RawQuery = url.Values{
		"container": {containerName}, "command": command, "stdin": {strconv.FormatBool(in != nil)}, "stdout": {"true"},
		"stderr": {"true"},
	}.Encode()
	webSocket, err := remotecommand.NewWebSocketExecutor(a.config, http.MethodGet, address.String())
	if err != nil {
		return 0, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(a.config, http.MethodPost, address)
	if err != nil {
		return 0, err
	}
	executor, err := remotecommand.NewFallbackExecutor(webSocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return 0, err
	}
	err = executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: in, Stdout: out, Stderr: errOut})
	if exited, ok := errors.AsType[utilexec.CodeExitError](err); ok {
		return exited.Code, nil
	}
	return 0, err
}
